"""Seeded models whose drafts are often right but not always, and what a speculating server must make of them."""

from dataclasses import replace

import torch

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import reference_traces
from sglang_amd_layers.ops.sampling.draw import draw_tokens
from tests import checkpoints
from tests.configs import FORMATS
from tests.damage import Checkpoint
from tests.packing import mtp_tensors
from tests.support import DEVICE

_BLOCK_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
# The next token then mostly follows from the last, while a wrong key or state still shows in its probability.
_DAMPING = 0.2


def predictable(folder, family="qwen3", **sizes):
    checkpoint = Checkpoint(checkpoints.seeded(folder / f"{family}-source", family, **sizes), folder / family)
    checkpoint.tensors = {
        name: one * _DAMPING if name.endswith(_BLOCK_OUTPUTS) else one for name, one in checkpoint.tensors.items()
    }
    embedding = checkpoint.tensors["model.embed_tokens.weight"]
    if family.startswith("gemma"):
        # It scales the embedding itself. That is also its head, which would then all but surely repeat the last token.
        checkpoint.tensors["model.norm.weight"] = (checkpoint.tensors["model.norm.weight"] + 1) / 3 - 1
    else:
        embedding /= embedding.float().std()
    return checkpoint


def _mute(tensors):
    return {name: one / 8 if name.endswith(_BLOCK_OUTPUTS) else one for name, one in tensors.items()}


def with_mtp(folder, **sizes):
    """A hybrid in GPTQ, its head too. Its MTP layer is in 16 bits, and goes by the last token."""
    checkpoint = predictable(folder, "qwen3_5", mtp_num_hidden_layers=1, **sizes)
    draft, norm = _mute(mtp_tensors(checkpoint.tensors)), checkpoint.tensors["model.norm.weight"]
    draft |= {"mtp.fc.weight": torch.eye(len(norm), 2 * len(norm)), "mtp.norm.weight": norm}
    checkpoint.configure(FORMATS["gptq"]).quantize("_proj|lm_head", checkpoints.as_gptq).tensors |= draft
    return checkpoint.save()


def with_nextn(folder, **sizes):
    """GLM stores its MTP layer as one more layer, with copies of the embedding and the head."""
    checkpoint = predictable(folder, "glm4_moe_lite", num_nextn_predict_layers=1, **sizes)
    stored, count = checkpoint.tensors, checkpoint.config["num_hidden_layers"]
    last, norm = f"model.layers.{count - 1}.", stored["model.norm.weight"]
    layer = _mute({name.removeprefix(last): one for name, one in stored.items() if name.startswith(last)}) | {
        "eh_proj.weight": torch.eye(len(norm), 2 * len(norm)), "shared_head.head.weight": stored["lm_head.weight"],
        "embed_tokens.weight": stored["model.embed_tokens.weight"],
        **{f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")},
    }  # fmt: skip
    stored |= {f"model.layers.{count}.{name}": one.clone() for name, one in layer.items()}
    return checkpoint.save()


def eagle3_for(target, folder):
    """It has rows for three quarters of the target's tokens. Its attention hands on the last token's embedding."""
    draft = Checkpoint(target.folder, folder / "eagle3")
    stored, (vocabulary, hidden) = target.tensors, target.tensors["lm_head.weight"].shape
    tokens = torch.tensor([token for token in range(vocabulary) if token % 4])
    draft.config = target.config | {
        "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": len(tokens),
        "num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 64, "head_dim": 64,
    }  # fmt: skip
    own, ones = torch.eye(hidden, 2 * hidden), torch.ones(hidden)
    layer = {
        # A token's query meets its own key best.
        **{f"self_attn.{name}_proj": gain * own for name, gain in {"q": 2, "k": 2, "v": 1}.items()},
        "self_attn.o_proj": torch.eye(hidden),
        **{f"mlp.{name}_proj": stored[f"model.layers.0.mlp.{name}_proj.weight"] / 8 for name in ("gate", "up", "down")},
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "hidden_norm"), ones),
    }
    draft.tensors = {f"midlayer.{name}.weight": one for name, one in layer.items()} | {
        "fc.weight": torch.zeros(hidden, 3 * hidden), "norm.weight": stored["model.norm.weight"],
        "lm_head.weight": stored["lm_head.weight"][tokens], "d2t": tokens - torch.arange(len(tokens)),
    }  # fmt: skip
    return draft.save()


def generate(server, prompts, new_tokens, **sampling):
    each = [
        sampling | {"max_new_tokens": new_tokens, "ignore_eos": True, "sampling_seed": seed}
        for seed in range(len(prompts))
    ]
    return server.post("/generate", input_ids=prompts, sampling_params=each).json()


def tokens_a_step(replies):
    """The first token of each comes from its prompt's step."""
    tokens = sum(len(reply["output_ids"]) - 1 for reply in replies)
    return tokens / sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)


def assert_greedy_is_right(server, reference, prompts, new_tokens, cached=0):
    """Each token has transformers' log-probability, and is its likeliest, near-ties aside. Gives the traces."""
    traces = parity.collect_together(server.client, prompts, [len(one) - 1 for one in prompts], new_tokens, 600)
    # SGLang reports a prompt's token as 0 if it is the vocabulary's last.
    traces = [
        replace(one, tokens=prompt + one.tokens[len(prompt) :]) for prompt, one in zip(prompts, traces, strict=True)
    ]
    drift, bound = parity.drift(traces, reference_traces(reference, traces)), DRIFT_BOUNDS["float16"]
    print(f"{server.log.parent.name}: {drift}")
    assert drift.within(bound) and min(trace.cached_tokens for trace in traces) >= cached
    for trace in traces:
        _assert_likeliest(_logits(reference, trace.tokens, new_tokens), trace.tokens[-new_tokens:])
    return traces


def _assert_likeliest(logits, tokens):
    assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() < 3 * DRIFT_BOUNDS["float16"]


@torch.no_grad()
def _logits(reference, tokens, count):
    return reference(torch.tensor([tokens[:-1]], device=reference.device)).logits[0, -count:].float().cpu()


def assert_greedy_tokens(server, reference, prompts, new_tokens, penalty=0.0):
    """Without log-probabilities, which would keep a step from being replayed whole. Gives the replies."""
    replies = generate(server, prompts, new_tokens, temperature=0, frequency_penalty=penalty)
    for prompt, reply in zip(prompts, replies, strict=True):
        rows = _logits(reference, prompt + reply["output_ids"], new_tokens)
        emitted = torch.nn.functional.one_hot(torch.tensor(reply["output_ids"]), rows.shape[1])
        _assert_likeliest(rows - penalty * (emitted.cumsum(0) - emitted), reply["output_ids"])
    return replies


def assert_sampled_as_without_drafts(server, reference, prompts, new_tokens):
    """With a seed, plain decoding draws each token by its position. Rounding may tip one draw in twenty."""
    temperature, limits = 1.5, {"top_k": 20, "top_p": 0.9, "min_p": 0.01}
    replies = generate(server, prompts, new_tokens, temperature=temperature, **limits)
    same, likeliest = [], []
    for seed, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        probs = (_logits(reference, prompt + reply["output_ids"], new_tokens) / temperature).softmax(1).to(DEVICE)
        by_row = (torch.full((new_tokens,), value, device=DEVICE) for value in (*limits.values(), seed))
        drawn = draw_tokens(probs, *by_row, torch.arange(new_tokens, device=DEVICE) + len(prompt) - 1)
        emitted = torch.tensor(reply["output_ids"], device=DEVICE)
        same += (drawn == emitted).tolist()
        likeliest += (probs.argmax(1) == emitted).tolist()
    assert sum(same) >= 0.95 * len(same) > sum(likeliest), (sum(same), sum(likeliest), len(same))
    return replies
