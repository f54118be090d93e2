"""Prefill steps of made-up requests, on a server's pools before it has any real ones, replayed or run eagerly."""

from array import array
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import CaptureHiddenMode
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

from .trial_steps import parts_of


def most_tokens(scheduler: Any) -> int:
    """In the three steps of `run_prompts` together."""
    allocator = scheduler.token_to_kv_pool_allocator
    return min(scheduler.max_req_input_len, allocator.available_size() - 4 * allocator.page_size)


def _step(scheduler: Any, requests: list[Req], replay: bool) -> Tensor:
    runner = scheduler.tp_worker.model_runner
    batch = ScheduleBatch.init_new(
        reqs=requests, req_to_token_pool=scheduler.req_to_token_pool, tree_cache=scheduler.tree_cache,
        token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator, model_config=runner.model_config,
        spec_algorithm=SpeculativeAlgorithm.NONE,
    )  # fmt: skip
    batch.prepare_for_extend()
    if batch.input_ids is None:
        batch.input_ids, batch.prefill_input_ids_cpu = batch.prefill_input_ids_cpu.to(batch.device), None
    # An EAGLE draft reads every token's hidden state.
    hidden = CaptureHiddenMode.FULL if runner.spec_algorithm.is_eagle() else None
    forward_batch = ForwardBatch.init_new(
        batch, runner, capture_hidden_mode=hidden, return_hidden_states_before_norm=False
    )
    with patch.object(runner, "prefill_cuda_graph_runner", runner.prefill_cuda_graph_runner if replay else None):
        output = runner.forward(forward_batch).logits_output
    parts = [parts_of(output)[0].float()]
    if hidden is not None:
        by_request = output.hidden_states[: sum(batch.extend_lens)].float().split(batch.extend_lens)
        # At about the logits' size, so that either would show.
        means = F.normalize(torch.stack([states.mean(0) for states in by_request]).nan_to_num(0, 0, 0))
        parts.append(means * parts[0].nan_to_num(0, 0, 0).norm(dim=1, keepdim=True))
    return torch.cat(parts, 1).cpu()


def run_prompts(scheduler: Any, tokens: int, short: int, seed: int, replay: bool) -> Tensor:
    """-> [requests, outputs], from a step that leaves its graph of `tokens` one row of padding.

    A step of `short` tokens before it gives it a prefix, and one after it reads the keys and the state that it wrote.
    Unless `short` is the size on trial, those are always replayed, which saves most of a second on a large model.
    The pools must be empty, and are left so.
    """
    generator, vocab = torch.Generator().manual_seed(seed), scheduler.model_config.vocab_size
    count = min(2, scheduler.max_running_requests, short // 4 + 1)
    requests = [Req(f"trial-{index}", "", array("q"), SamplingParams()) for index in range(count)]
    outputs = []
    try:
        for total, size in ((short, short), (max(1, tokens - 1), tokens), (short, short)):
            lengths = [total - total // 4, total // 4] if count == 2 else [total]
            for request, length in zip(requests, lengths, strict=True):
                request.prefix_len, request.logprob_start_len = len(request.origin_input_ids), -1
                request.origin_input_ids.extend(torch.randint(vocab, (length,), generator=generator).tolist())
                request.full_untruncated_fill_ids = request.origin_input_ids
                request.extend_end = len(request.origin_input_ids)
            outputs.append(_step(scheduler, requests, replay or size != tokens))
    finally:
        scheduler.req_to_token_pool.clear()
        scheduler.token_to_kv_pool_allocator.clear()
    return torch.cat(outputs[1:], 1)
