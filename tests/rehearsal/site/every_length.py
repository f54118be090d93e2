"""Has a speculating server take each length of draft in turn, whichever is fastest, so that a short test meets all."""

from itertools import count


def in_turn(module):
    steps = count()
    module.DraftLengths.launch = lambda self, requests, lengths: lengths[-1 - next(steps) % len(lengths)]


PATCHES = {"sglang_amd_layers.layers.speculation.lengths": in_turn}
