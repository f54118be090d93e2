"""Times GPU work by graph replay over rotating inputs, so that neither Python nor the cache is what is measured."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ..routing.examples import Arguments, tensors_in
from .cases import Case

# Several times the largest last-level cache that a supported GPU has.
_ROTATED_BYTES = 2**30
_MAX_COPIES = 64
_REPLAYS = 9
_CALLS_PER_GRAPH = 8


class Timing(NamedTuple):
    microseconds: float
    noise: float
    """The replays' interquartile range, as a share of the median."""


def rotating_arguments(case: Case) -> list[Arguments]:
    first = case.arguments("cuda")
    if rotations := case.op.examples.rotations:
        return rotations(first)
    size = sum(value.nbytes for value in tensors_in(first).values())
    return [first, *(case.arguments("cuda") for _ in range(min(_MAX_COPIES, _ROTATED_BYTES // size + 1) - 1))]


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def time_replays(runs: Sequence[Callable[[], Any]]) -> Timing:
    calls = [*runs] * -(-_CALLS_PER_GRAPH // len(runs))
    graph, stream = torch.cuda.CUDAGraph(), _stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # AITER and hipBLASLt set up a workspace for each stream, which they cannot do once it is being captured.
        for run in runs:
            run()
        torch.cuda.synchronize()
        # Not `torch.cuda.graph`, which collects garbage each time and so takes longer than the timing.
        graph.capture_begin()
        try:
            for run in calls:
                run()
        finally:
            graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) / len(calls) for start, end in pairwise(marks)]
    low, median, high = statistics.quantiles(times, n=4)
    del graph
    torch.cuda.empty_cache()
    return Timing(median, (high - low) / median)


def memory_bandwidth() -> float:
    """Bytes read and written per second. In a graph a plain copy can be slower than a kernel that does the same."""
    source, target = torch.randn(2, _ROTATED_BYTES // 4, device="cuda")
    copies = partial(target.copy_, source), partial(torch.neg, source, out=target)
    microseconds = min(time_replays([copy]).microseconds for copy in copies)
    del source, target, copies
    torch.cuda.empty_cache()
    return 2 * _ROTATED_BYTES / microseconds * 1e6
