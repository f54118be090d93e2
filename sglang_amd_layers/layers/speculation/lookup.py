"""N-gram speculation that never waits for the GPU.

SGLang's matches on the host, so each step waits for the last one's tokens, and its drafts are trees, for each node of
which a hybrid keeps a whole state. This one drafts a chain from the request's own tokens, and verifies it as
EAGLE does.
"""

from typing import Any, NoReturn

import torch
from sglang.kernels.ops.speculative.eagle import build_chain_tree
from sglang.srt.model_executor.forward_mode import CaptureHiddenMode
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_context, get_spec
from sglang.srt.speculative.adaptive_runtime_state import SpecRuntimeState
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.eagle_info import EagleVerifyInput
from sglang.srt.speculative.eagle_worker_common import run_eagle_verify
from sglang.srt.speculative.eagle_worker_v2 import STOCK_SPECULATIVE_RUNTIME_HOOKS, get_plan_stream
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_utils import record_stream_for_v2_verify
from torch import Tensor

from .controller import Controller
from .history import History


def reach_of(batch: Any) -> int:
    """A bound on the requests' lengths that seldom changes.

    The host has not seen the last step's tokens yet, but it has allocated slots for them.
    """
    longest = max(request.kv.kv_allocated_len for request in batch.reqs)
    return max(4096, 2 ** (longest - 1).bit_length())


class LookupWorker(BaseSpecWorker):
    adaptive_controller: Controller

    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker, self.model_runner = target_worker, None, target_worker.model_runner
        self.speculative_num_steps: int = get_spec().speculative_num_steps
        self._plan_stream, self._plan_stream_context = get_plan_stream(self.model_runner.device)

    @property
    def speculative_num_draft_tokens(self) -> int:
        return self.speculative_num_steps + 1

    def alloc_memory_pool(self, **pools: Any) -> None:
        table = self.model_runner.req_to_token_pool.req_to_token
        self._history = History(len(table), table.shape[1], self.model_runner.model_config.vocab_size, table.device)

    def _state(self, steps: int, backend: Any, graphs: Any) -> Any:
        return SpecRuntimeState(steps, steps + 1, None, None, backend, graphs, None, None)

    def init_cuda_graphs(self) -> None:
        runner = self.model_runner
        first = self._state(self.speculative_num_steps, runner.attn_backend, runner.decode_cuda_graph_runner)
        self.adaptive_controller.register(first)
        self.adaptive_controller.init_states()

    def build_adaptive_runtime_state(self, steps: int, width: int) -> Any:
        with get_spec().override(speculative_num_steps=steps, speculative_num_draft_tokens=width):
            backend, graphs = self.model_runner._get_attention_backend(), self.model_runner.decode_cuda_graph_runner
            if isinstance(graphs, DecodeCudaGraphRunner):
                graphs = DecodeCudaGraphRunner(self.model_runner, attn_backend=backend)
        return self._state(steps, backend, graphs)

    def apply_runtime_state(self, state: Any) -> None:
        self.speculative_num_steps = steps = state.speculative_num_steps
        self.model_runner.attn_backend = state.target_attn_backend
        self.model_runner.decode_cuda_graph_runner = state.target_graph_runner
        get_context().override(__name__, speculative_num_steps=steps, speculative_num_draft_tokens=steps + 1)

    def on_verify_complete_cpu(self, num_correct_drafts_per_req: list[int], batch_size: int = 0) -> None:
        self.adaptive_controller.on_verify_complete(num_correct_drafts_per_req, batch_size)

    def _no_corpus(self, *args: Any) -> NoReturn:
        raise ValueError(
            "--speculate drafts from a request's own tokens. For a corpus, use --speculative-algorithm NGRAM."
        )

    add_external_corpus = remove_external_corpus = list_external_corpora = _no_corpus

    def _prefill(self, batch: Any) -> Any:
        record_stream_for_v2_verify(batch, None, torch.get_device_module(self.model_runner.device).current_stream())
        result = self.target_worker.forward_batch_generation(batch)
        for request in batch.reqs:
            self._history.begin(request.kv.req_pool_idx, request.origin_input_ids + request.output_ids)
        self._history.write(batch.req_pool_indices, batch.seq_lens, result.next_token_ids[:, None])
        result.new_seq_lens = batch.seq_lens.clone()
        return result

    def _chains(self, batch: Any) -> Any:
        steps, roots, rows = self.speculative_num_steps, batch.spec_info.accept_tokens, batch.req_pool_indices
        drafts = roots.new_empty((len(roots), 0), dtype=torch.int64)
        if steps:
            drafts = self._history.drafts(rows, batch.seq_lens, reach_of(batch), steps)
        mask, positions, nodes, children, siblings, tokens, slots, mrope = build_chain_tree(
            roots, drafts, batch.seq_lens, req_pool_indices=rows, req_to_token=batch.req_to_token_pool.req_to_token,
            with_mrope=self.model_runner.model_config.model_is_mrope and not any(batch.multimodal_inputs),
        )  # fmt: skip
        return EagleVerifyInput(
            draft_token=tokens, custom_mask=mask, positions=positions, retrieve_index=nodes,
            retrieve_next_token=children, retrieve_next_sibling=siblings, retrieve_cum_len=None, spec_steps=steps,
            topk=1, draft_token_num=steps + 1, capture_hidden_mode=CaptureHiddenMode.FULL, seq_lens_sum=None,
            seq_lens_cpu=None, prepared_out_cache_loc=slots, prepared_mrope_positions=mrope,
        )  # fmt: skip

    def _verify(self, batch: Any) -> Any:
        batch.spec_info, runner = self._chains(batch), self.model_runner
        result = run_eagle_verify(
            batch, speculative_runtime_hooks=STOCK_SPECULATIVE_RUNTIME_HOOKS, target_worker=self.target_worker,
            req_to_token_pool=runner.req_to_token_pool, token_to_kv_pool_allocator=runner.token_to_kv_pool_allocator,
            plan_stream=self._plan_stream, plan_stream_ctx=self._plan_stream_context, topk=1,
            num_draft_tokens=self.speculative_num_draft_tokens, device=runner.device, finalize_tree_path=False,
        )  # fmt: skip
        # Those past the accepted ones are overwritten by the next step, before anything reads them.
        self._history.write(batch.req_pool_indices, batch.seq_lens + 1, result.next_token_ids.view(len(batch.reqs), -1))
        return result

    def forward_batch_generation(self, batch: Any, on_publish: Any = None, pp_proxy_tensors: None = None) -> Any:
        is_decode = batch.forward_mode.is_decode()
        result = self._verify(batch) if is_decode else self._prefill(batch)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        newest: Tensor = result.next_draft_input.bonus_tokens if is_decode else result.next_token_ids.int()
        # The scheduler hands this on to the requests' next step, whichever batch that is in.
        result.next_draft_input = NgramVerifyInput(
            draft_token_num=1, new_seq_lens=result.new_seq_lens, accept_tokens=newest, accept_lens=newest
        )
        return result
