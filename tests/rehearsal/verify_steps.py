"""Runs SGLang's verify step as on a Radeon, with the plugin's hooks, once for each line of JSON on standard input.

Every request has the same drafted tree and the same logits. The reply lists the tokens that each one emits.
"""

import contextlib
import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import sglang.srt.managers.scheduler  # noqa: F401
import torch
from sglang.kernels.ops.sampling import murmur_hash, renorm_triton
from sglang.kernels.ops.speculative import target_only_sampling, verify_sampling
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.sampling.sampling_batch_info import TOP_K_ALL, SamplingBatchInfo, SamplingFacts
from sglang.srt.speculative import dflash_utils, eagle_utils
from sglang.srt.speculative.ngram_info import NgramVerifyInput

from sglang_amd_layers.fixes import speculation
from sglang_amd_layers.layers import sampler
from sglang_amd_layers.stand_ins import cpu
from tests.support import DEVICE

load_plugins()
if DEVICE == "cpu":
    murmur_hash.murmur_hash32 = cpu.murmur_hash32
    # It refuses a tensor on the CPU, though the interpreter can run the kernels.
    renorm_triton._prepare_probs = torch.Tensor.contiguous

# What the plugin replaces: `stock` in a step puts one of them back.
STOCK = {
    "argmax": ("_verify_uses_greedy", eagle_utils._verify_uses_greedy.__wrapped__),
    "walk": (
        "tree_speculative_sampling_target_only",
        target_only_sampling.tree_speculative_sampling_target_only_triton,
    ),
}


def for_each(draws, row, dtype=None):
    return torch.tensor([row] * draws, dtype=dtype, device=DEVICE)


def sampling_info(draws, vocabulary, temperature, top_k=TOP_K_ALL, top_p=1.0, min_p=0.0, seeded=False):
    facts = SamplingFacts.from_top_ks(top_k, top_k, need_top_p=top_p < 1, need_min_p=min_p > 0)
    return SamplingBatchInfo(
        vocabulary, DEVICE, temperatures=for_each(draws, [temperature]), top_ks=for_each(draws, top_k, torch.int32),
        top_ps=for_each(draws, top_p), min_ps=for_each(draws, min_p), facts=facts,
        sampling_seeds=torch.arange(draws, device=DEVICE) if seeded else None,
    )  # fmt: skip


def as_a_tree(candidates, parents, logits, info):
    """The step of EAGLE, EAGLE3, MTP, a standalone draft, Gemma 4's drafter and n-gram."""
    (draws, nodes), order = candidates.shape, range(len(parents))
    first_child = [next((child for child in order if parents[child] == node), -1) for node in order]
    sibling = [next((other for other in order[node + 1 :] if parents[other] == parents[node]), -1) for node in order]
    tree = NgramVerifyInput(
        candidates.flatten(), new_seq_lens=candidates, draft_token_num=nodes,
        retrieve_index=torch.arange(draws * nodes, device=DEVICE).view(draws, nodes),
        retrieve_next_token=for_each(draws, first_child), retrieve_next_sibling=for_each(draws, sibling),
    )  # fmt: skip
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    tree.positions = 9 + for_each(draws, depths).flatten()
    batch = SimpleNamespace(device=DEVICE, forward_mode=ForwardMode.TARGET_VERIFY, seq_lens=for_each(draws, 9))
    output = LogitsProcessorOutput(next_token_logits=logits)
    tokens, lengths, paths = eagle_utils.eagle_sample(tree, batch, output, logits, info, watermark=False)
    return [tokens[path[:length]].tolist() for path, length in zip(paths, lengths.tolist(), strict=True)]


def as_a_block(candidates, parents, logits, info):
    """The step of DFlash."""
    accepted, bonus = dflash_utils.compute_dflash_sampling_correct_drafts_and_bonus(
        candidates=candidates, next_token_logits=logits, sampling_info=info
    )
    tokens, lengths = dflash_utils.block_accept_tokens(candidates, accepted, bonus)
    return [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]


def verify(tokens, parents, logits, draws, sampling, block=False, stock=None, threshold=1.0, drawn=True):
    """Where our sampler does not draw, as in deterministic mode, a walk over SGLang's probabilities does."""
    torch.manual_seed(0)
    info = sampling_info(draws, len(logits[0]), **sampling)
    with (
        get_context().override_server_args(speculative_accept_threshold_single=threshold),
        patch.object(type(get_parallel()), "tp_group", SimpleNamespace(world_size=1), create=True),
        patch.object(eagle_utils, *STOCK[stock]) if stock else contextlib.nullcontext(),
        patch.object(sampler, "is_ours", lambda: not stock and drawn),
    ):
        step = as_a_block if block else as_a_tree
        return step(for_each(draws, tokens), parents, for_each(draws, logits).flatten(0, 1), info)


def top_k_in_parts():
    probs, top_ks = torch.rand(5, 64, device=DEVICE).softmax(1), torch.arange(1, 6, device=DEVICE)
    with patch.object(speculation, "_SORTED_AT_ONCE", 128), patch.object(torch, "sort", wraps=torch.sort) as sort:
        in_parts = renorm_triton.top_k_renorm_probs_triton(probs, top_ks)
        rows = [len(call.args[0]) for call in sort.call_args_list]
        whole = renorm_triton.top_k_renorm_probs_triton.__wrapped__(probs, top_ks)
    return {"same": torch.equal(in_parts, whole), "rows": rows, "stock rows": len(sort.call_args.args[0])}


def stock_has_a_sampler():
    return verify_sampling.tree_speculative_sampling_target_only is not None


if __name__ == "__main__":
    for line in sys.stdin:
        name, arguments = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            reply = globals()[name](**arguments)
        print(json.dumps(reply), flush=True)
