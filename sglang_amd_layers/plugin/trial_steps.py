"""Decode steps of made-up requests, on a server's pools before it has any real ones, replayed or run eagerly."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.dp_attention import set_dp_buffer_len, set_is_extend_in_batch
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.sampling.sampling_params import SamplingParams
from torch import Tensor

# The second step reads the keys and the recurrent state that the first one wrote.
_STEPS = 2
# Logits are kept at even intervals, so that a copy of a large batch's takes a few MiB.
_KEPT_LOGITS = 4096


@dataclass(frozen=True)
class Requests:
    graphs: Any
    """SGLang's runner of the decode graphs. Under speculation their step verifies a draft."""
    rows: Tensor
    """[requests], in the table of requests."""
    slots: Tensor
    """[requests, 1 + _STEPS * tokens a step], in the KV pool. The first stands for the prompt."""

    def run(self, count: int, seed: int, replay: bool) -> Tensor:
        """-> [count, outputs]: what the steps give for that many requests, whose tokens follow from the seed."""
        generator, outputs = torch.Generator().manual_seed(seed), []
        self.clear_states()
        for step in range(_STEPS):
            batch, proxy = self._batch(count, step, generator)
            with forward_context(ForwardContext(attn_backend=self.graphs.attn_backend), forward_batch=batch):
                output = self.graphs.execute(batch, pp_proxy_tensors=proxy) if replay else self._eager(batch, proxy)
            outputs += [part[: len(batch.input_ids)].float().reshape(count, -1).cpu() for part in parts_of(output)]
        return torch.cat(outputs, 1)

    def clear_states(self) -> None:
        runner = self.graphs.model_runner
        if (table := runner.req_to_token_pool).holds_state_slots:
            states = runner.runner_ids.state_ids(table.state_sub_pool).ids(table.get_mamba_indices(self.rows))
            runner.token_to_kv_pool_allocator.state.pool.clear_slots(states)

    def _batch(self, count: int, step: int, generator: torch.Generator) -> tuple[Any, Any]:
        """The batch that the graph was captured with, but with tokens, positions and slots of its own for each row."""
        runner, width, device = self.graphs.model_runner, self.graphs.captured_req_width, self.rows.device
        batch, _, proxy = self.graphs.capture_prepare(count)
        cached, verifies = 1 + step * width, batch.forward_mode.is_target_verify()
        batch.input_ids = torch.randint(runner.model_config.vocab_size, (count * width,), generator=generator).to(
            device
        )
        batch.positions = torch.arange(cached, cached + width, device=device).repeat(count)
        batch.mrope_positions = batch.positions.repeat(3, 1)
        batch.req_pool_indices = self.rows[:count].clone()
        batch.out_cache_loc = self.slots[:count, cached : cached + width].flatten().clone()
        # The length of a request that verifies leaves out its draft.
        batch.seq_lens_cpu = torch.full_like(batch.seq_lens_cpu, cached if verifies else cached + width)
        batch.seq_lens = batch.orig_seq_lens = batch.seq_lens_cpu.to(batch.seq_lens)
        batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        batch.original_global_num_tokens_cpu = [count]
        if verifies:
            _draft_chains(batch.spec_info, count, cached, width, device)
        runner.runner_ids.own_plan(batch).bind(batch, runner.runner_ids)
        if batch.lora_ids is not None:
            runner.lora_manager.prepare_lora_batch(batch)
        if proxy is not None:
            proxy = PPProxyTensors({name: _noise_like(tensor, generator) for name, tensor in proxy.tensors.items()})
        return batch, proxy

    def _eager(self, batch: Any, proxy: Any) -> Any:
        runner, is_padded = self.graphs.model_runner, batch.dp_padding_mode.is_max_len()
        set_dp_buffer_len(batch.global_dp_buffer_len, len(batch.input_ids), is_padded, batch.global_num_tokens_cpu)
        set_is_extend_in_batch(False)
        with self.graphs.model_context():
            self.graphs.attn_backend.init_forward_metadata(batch)
            return runner.model.forward(batch.input_ids, batch.positions, batch, **runner._pp_kwargs(proxy))


def _draft_chains(draft: Any, count: int, cached: int, width: int, device: torch.device) -> None:
    """A kernel that reads the tree, one that reads the mask and one that is simply causal then all agree."""
    if draft.custom_mask is not None:
        draft.custom_mask = draft.custom_mask.new_ones(width, cached + width).tril(cached).flatten().repeat(count)
    if hasattr(draft, "retrieve_next_token"):
        draft.retrieve_next_token = torch.tensor([*range(1, width), -1], device=device).repeat(count, 1)
        draft.retrieve_next_sibling = torch.full_like(draft.retrieve_next_token, -1)


def _noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator).to(tensor) if tensor.is_floating_point() else tensor.clone()


def parts_of(output: Any) -> list[Tensor]:
    if isinstance(output, PPProxyTensors):
        return list(output.tensors.values())
    logits = output.next_token_logits
    kept = logits[:, :: max(1, logits.shape[1] // _KEPT_LOGITS)]
    # An offset that all of a row's logits share changes no probability, and would make any difference look small.
    return [kept - kept.nan_to_num(0, 0, 0).mean(1, keepdim=True)]


def _take_slots(storage: Any, rows: Tensor, length: int, page_size: int) -> Tensor:
    if page_size == 1:
        return storage.take_tokens(len(rows) * length, make_room=lambda tokens: None)
    none, lengths = torch.zeros_like(rows), torch.full_like(rows, length)
    return storage.take_extend(
        rows=rows, prefix_lens=none, prefix_lens_cpu=none.cpu(), seq_lens=lengths, seq_lens_cpu=lengths.cpu(),
        last_loc=none - 1, num_tokens=len(rows) * length, make_room=lambda tokens: None,
    )  # fmt: skip


@contextmanager
def made_up_requests(graphs: Any) -> Iterator[Requests]:
    """As many as the largest graph takes, if the pools hold them. The pools must be empty, and are left so."""
    runner, length = graphs.model_runner, 1 + _STEPS * graphs.captured_req_width
    table, allocator = runner.req_to_token_pool, runner.token_to_kv_pool_allocator
    storage, pages = kv_storage_of(table, allocator), -(-length // allocator.page_size)
    count = min(graphs.max_bs, runner.max_running_requests, table.available_size())
    count = min(count, allocator.available_size() // allocator.page_size // pages)
    try:
        members = [Req(f"trial-{index}", "", array("q", [0]), SamplingParams()) for index in range(count)]
        rows = torch.tensor(storage.acquire(members), device=runner.device)
        storage.reset_new_rows()
        slots = _take_slots(storage, rows, length, allocator.page_size).view(count, length)
        table.req_to_token[rows, :length] = slots.to(table.req_to_token.dtype)
        requests = Requests(graphs, rows, slots)
        yield requests
        requests.clear_states()
    finally:
        table.clear()
        allocator.clear()
