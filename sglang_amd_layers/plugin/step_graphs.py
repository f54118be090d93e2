"""Replays a whole speculative step from graphs: draft, verify, accept, commit, and the draft's catching up.

SGLang has a graph for each of the three passes, and about sixty launches between them. Those take the host longer than
the GPU takes over an 8B model's whole step. So they are recorded too, from SGLang's own code, on a stand-in for the
batch. The stand-in knows nothing of the requests but a few tensors, so a recording cannot depend on anything else.
"""

import copy
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import msgspec
import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.speculative import spec_utils
from torch import Tensor

from .recording import Recording

logger = logging.getLogger(__name__)

# With more tokens in a step, the GPU takes longer than the host does, and a recording's own memory would count.
_MOST_ROWS = 64
_MOST_KINDS = 128
_SHARED = ("req_to_token_pool", "token_to_kv_pool_allocator", "tree_cache", "model_config", "device", "spec_algorithm")
# The tensors that a step reads: of the batch, its sampling, its penalties, and what the last step handed on.
_OF_THE_BATCH = ("req_pool_indices", "seq_lens", "orig_seq_lens", "mamba_track_indices")
_OF_SAMPLING = ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seeds")
_OF_PENALTIES = ("rows", "penalty_indices")
_HANDED_ON = ("bonus_tokens", "topk_p", "topk_index", "hidden_states", "accept_tokens", "accept_lens")
Step = Callable[[Any], Any]


def _tensors(owner: Any, names: tuple[str, ...]) -> dict[str, Tensor]:
    return {name: value for name in names if (value := getattr(owner, name, None)) is not None}


def _clones(owner: Any, names: tuple[str, ...]) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in _tensors(owner, names).items()}


def _inputs(batch: Any) -> list[Tensor]:
    info = batch.sampling_info
    owners = (
        (batch, _OF_THE_BATCH),
        (info, _OF_SAMPLING),
        (info.penalties, _OF_PENALTIES),
        (batch.spec_info, _HANDED_ON),
    )
    return [tensor for owner in owners for tensor in _tensors(*owner).values()]


def _facts(info: Any) -> Any:
    """With every limit on, since a limit that a request does not use has its neutral value."""
    limits = dict.fromkeys(("need_top_k", "need_top_p", "need_min_p", "npu_top_k_top_p_eligible"), True)
    return msgspec.structs.replace(info.facts, max_top_k=None, **limits)


def _with_clones(handed_on: Any) -> Any:
    own = copy.copy(handed_on)
    vars(own).update(_clones(handed_on, _HANDED_ON))
    return own


def _stand_in(batch: Any, longest: int) -> Any:
    info, count = batch.sampling_info, len(batch.reqs)
    penalties = info.penalties and replace(info.penalties, **_clones(info.penalties, _OF_PENALTIES))
    sampling = SamplingBatchInfo(
        info.vocab_size, info.device, facts=_facts(info), penalties=penalties, **_clones(info, _OF_SAMPLING)
    )
    slots = SimpleNamespace(kv_committed_len=0, kv_allocated_len=longest)
    request = SimpleNamespace(rid="", lora_id=None, token_type_ids=None, seqlen=longest, kv=slots)
    return ScheduleBatch(
        reqs=[request] * count, multimodal_inputs=[None] * count,
        forward_mode=batch.forward_mode, sampling_info=sampling, spec_info=_with_clones(batch.spec_info),
        **{name: getattr(batch, name) for name in _SHARED}, **_clones(batch, _OF_THE_BATCH),
    )  # fmt: skip


def _needs_the_host(batch: Any) -> bool:
    info, facts = batch.sampling_info, batch.sampling_info.facts
    edits = facts.grammar, facts.watermark, facts.logit_bias, facts.custom_logit_processor
    extras = batch.return_logprob, batch.return_hidden_states, batch.has_bidir_reqs, any(batch.multimodal_inputs or ())
    return any((*edits, *extras)) or info.sampling_mask_batch_indices is not None or batch.seq_lens_cpu is not None


class _RecordedStep:
    def __init__(self, step: Step, batch: Any, longest: int, pool: Any, stream: torch.cuda.Stream) -> None:
        stand_in = _stand_in(batch, longest)
        self._inputs = _inputs(stand_in)
        # They come from the requests, and so are among the inputs.
        with patch.object(spec_utils, "set_mamba_track_indices_from_reqs", lambda *args: None):
            self._recording = Recording(lambda: step(stand_in), pool, stream)

    def run(self, batch: Any) -> Any:
        torch._foreach_copy_(self._inputs, _inputs(batch))
        result = self._recording.replay()
        return GenerationBatchResult(
            logits_output=copy.copy(result.logits_output), can_run_cuda_graph=True,
            speculative_num_draft_tokens=result.speculative_num_draft_tokens,
            next_draft_input=_with_clones(result.next_draft_input),
            **_clones(result, ("next_token_ids", "accept_lens", "new_seq_lens")),
        )  # fmt: skip


class StepGraphs:
    """A kind of step runs as SGLang has it the first time, which compiles its kernels, and is recorded the second."""

    def __init__(self, worker: Any, step: Callable[..., Any]) -> None:
        self._worker, self._step, self._has_failed = worker, step, False
        self._kinds: OrderedDict[Hashable, _RecordedStep | None] = OrderedDict()
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def _kind(self, batch: Any, longest: int) -> Hashable | None:
        """All that a recording depends on. None for a step that has none."""
        width, penalties = self._worker.speculative_num_draft_tokens, batch.sampling_info.penalties
        is_drawn_on_the_host = spec_utils.SIMULATE_ACC_LEN % 1
        is_timed = self._worker.target_worker.model_runner.device_timer is not None
        if self._has_failed or is_timed:
            return None
        if len(batch.reqs) * width > _MOST_ROWS or is_drawn_on_the_host or _needs_the_host(batch):
            return None
        tables = None
        if penalties:
            # This also writes the rows of new requests, for which the tables may move.
            if (live := penalties.pool.live_tables()) is None:
                return None
            tables = penalties.kinds, *((table.data_ptr(), table.shape) for table in live)
        spec_utils.prepare_mamba_track_for_verify(batch)
        layouts = tuple((tensor.shape, tensor.dtype) for tensor in _inputs(batch))
        return width, longest, _facts(batch.sampling_info), tables, layouts, spec_utils.SIMULATE_ACC_LEN

    def _recorded(self, kind: Hashable, batch: Any, longest: int) -> _RecordedStep | None:
        if kind in self._kinds and self._kinds[kind] is None:
            try:
                is_first = not any(self._kinds.values())
                self._kinds[kind] = _RecordedStep(self._step, batch, longest, self._pool, self._stream)
                if is_first:
                    logger.info("AMD layers: speculative steps are replayed whole.")
            except Exception:
                self._has_failed = True
                logger.warning("AMD layers: a speculative step could not be recorded, so none will be.", exc_info=True)
        return self._kinds.get(kind)

    def run(self, batch: Any, longest: int, on_publish: Callable[[Tensor], None] | None) -> Any:
        """`longest` bounds the requests' lengths, for a worker that reads that. Otherwise it is 0."""
        kind = self._kind(batch, longest)
        if (recorded := self._recorded(kind, batch, longest)) is None:
            result = self._step(batch, on_publish)
            has_more = result.kv_weight_version_record or result.routed_experts_output or result.indexer_topk_output
            if kind and result.can_run_cuda_graph and not has_more:
                self._kinds[kind] = None
                if len(self._kinds) > _MOST_KINDS:
                    self._kinds.popitem(last=False)
            return result
        self._kinds.move_to_end(kind)
        result = recorded.run(batch)
        # Without an event, the scheduler's next writes to the pools wait for the whole step.
        self._worker.last_shared_read_runner.shared_read_done_event = None
        if on_publish:
            on_publish(result.new_seq_lens)
        return result
