"""Has `DraftLengths` steer SGLang's adaptive speculation, which keeps a set of graphs for each length."""

import time
from typing import Any

from sglang.srt.model_executor.cuda_graph_config import with_phase
from sglang.srt.runtime_context import get_context, get_exec, get_parallel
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

    def init_states(self, cuda_graph_bs: list[int] | None = None) -> None:
        """SGLang would capture every size of batch at every length."""
        graphs = get_exec().graph.cuda_graph_config
        self.params.set_cuda_graph_bs(None if graphs.decode.backend == "disabled" else graphs.decode.bs)
        for length in set(self.candidate_steps) - self._states.keys():
            sizes = self.params.cuda_graph_bs_for_step(length)
            if sizes == []:
                # No batch is padded to a size that has this length.
                continue
            with get_exec().graph.override(
                cuda_graph_config=with_phase(graphs, "decode", bs=sizes or graphs.decode.bs)
            ):
                self.register(self.worker.build_adaptive_runtime_state(length, length + 1))

    def activate_step_by_batch(self, batch_size: int) -> None:
        """SGLang calls this inside a step, whose length is chosen by then."""

    def choose(self, batch: Any) -> None:
        """A prompt's step needs the first length's attention backend, with which the prefill graphs were captured."""
        length, size = FIRST_LENGTH, len(batch.reqs)
        if batch.forward_mode.is_decode():
            length = self._lengths.launch(size, self.params._route(size).candidate_steps)
        else:
            self._lengths.interrupt()
        if length != self.worker.speculative_num_steps:
            changes = get_context()._overrides_log
            known = len(changes)
            self._activate(length)
            # SGLang lists every change to its settings, and would do so for as long as the server runs.
            del changes[known:]

    def on_verify_complete(self, num_correct_drafts_per_req: list[int], batch_size: int) -> None:
        self._lengths.finish(num_correct_drafts_per_req, time.perf_counter())
