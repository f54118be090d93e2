"""Captures a function's launches as graphs, though it replays graphs of its own, which a capture cannot hold."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar
from unittest.mock import patch

import torch

T = TypeVar("T")


class Recording(Generic[T]):
    def __init__(self, function: Callable[[], T], pool: Any, stream: torch.cuda.Stream) -> None:
        """Runs nothing on the GPU. Recordings that share a `pool` overwrite each other's results."""
        self._pool = pool
        self._graphs: list[torch.cuda.CUDAGraph] = []
        with torch.cuda.stream(stream), patch.object(torch.cuda.CUDAGraph, "replay", lambda inner: self._cut(inner)):
            self._begin()
            try:
                self._result = function()
            finally:
                self._graphs[-1].capture_end()

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # Not `torch.cuda.graph`, which would wait for the GPU and collect garbage while requests are running.
        self._graphs[-1].capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _cut(self, inner: torch.cuda.CUDAGraph) -> None:
        self._graphs[-1].capture_end()
        self._graphs.append(inner)
        self._begin()

    def replay(self) -> T:
        for graph in self._graphs:
            graph.replay()
        return self._result
