"""N-gram lookup, against a plain search."""

from array import array

import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_amd_layers.layers.speculation.history import History
from tests.support import DEVICE


def plain_lookup(tokens, count):
    def matched(end):
        pairs = zip(reversed(tokens[: end + 1]), reversed(tokens[-8:]), strict=False)
        return next((at for at, (one, other) in enumerate(pairs) if one != other), min(8, end + 1))

    source, longer = max(range(len(tokens) - 1), key=lambda end: (matched(end), end)) + 1, list(tokens)
    for at in range(count):
        longer.append(longer[source + at])
    return longer[len(tokens) :]


def on_device(*values):
    return torch.tensor(values, device=DEVICE)


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=40), min_size=1, max_size=3), st.integers(1, 7))
def test_it_drafts_what_followed_the_longest_and_latest_match(texts, count):
    history, rows = History(5, 48, 3, torch.device(DEVICE)), [4, 1, 2][: len(texts)]
    for row, text in zip(rows, texts, strict=True):
        # What an earlier request has left in the row.
        history.begin(row, array("q", [2, 1, 0] * 16))
        history.begin(row, array("q", text[:-1]))
    newest = on_device(*(len(text) - 1 for text in texts))
    history.write(on_device(*rows), newest, on_device(*([text[-1], 0] for text in texts)))
    drafts = history.drafts(on_device(*rows), newest, 4096, count)
    assert drafts.tolist() == [plain_lookup(text, count) for text in texts]


def test_an_images_placeholders_are_never_drafted_as_they_are():
    history = History(1, 16, 10, torch.device(DEVICE))
    history.begin(0, array("q", [5, 2**30, -7, 5]))
    assert history.drafts(on_device(0), on_device(3), 16, 3).tolist() == [[9, 0, 5]]
