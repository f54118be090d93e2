"""Has `DraftLengths` steer SGLang's adaptive speculation, which keeps a set of graphs for each length."""

import time
from typing import Any

from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.speculative.adaptive_runtime_state import AdaptiveController
from sglang.srt.speculative.adaptive_spec_params import AdaptiveSpeculativeParams

from ..drafting import FIRST_LENGTH, LENGTHS
from .lengths import DraftLengths


def _of_the_first_rank(length: int) -> int:
    return get_parallel().tp_group.broadcast_object(length)


class Controller(AdaptiveController):
    def __init__(self, worker: Any) -> None:
        super().__init__(worker, AdaptiveSpeculativeParams(FIRST_LENGTH, LENGTHS))
        self._lengths = DraftLengths(FIRST_LENGTH, max(self.candidate_steps), _of_the_first_rank)

    def activate_step_by_batch(self, batch_size: int) -> None:
        length = self._lengths.launch(batch_size, self.params._route(batch_size).candidate_steps)
        if length != self.worker.speculative_num_steps:
            changes = get_context()._overrides_log
            known = len(changes)
            self._activate(length)
            # SGLang lists every change to its settings, and would do so for as long as the server runs.
            del changes[known:]

    def on_verify_complete(self, num_correct_drafts_per_req: list[int], batch_size: int) -> None:
        self._lengths.finish(num_correct_drafts_per_req, time.perf_counter())
