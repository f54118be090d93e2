"""Each refusal, with a call just inside its boundary and one just outside."""

import ast
import re
from dataclasses import replace

import pytest
import torch

from sglang_amd_layers import (
    Machine,
    choose_experts,
    decode_attention,
    experts,
    extend_attention,
    fp8_linear,
    int_linear,
    linear,
    rms_norm,
)
from sglang_amd_layers.ops.activation import act_and_mul
from sglang_amd_layers.ops.attention import delta_rule, delta_step
from sglang_amd_layers.ops.attention.rope import qk_rope, store_kv
from sglang_amd_layers.ops.quantization import embedding
from sglang_amd_layers.ops.sampling import draw, penalties
from sglang_amd_layers.routing.examples import Tensors
from sglang_amd_layers.routing.op import Findings, adopt, call_of
from tests.support import ROOT, meta

INSTINCT = Machine.for_arch("gfx950", {"aiter": "0.1.20", "flashinfer": "0.6"})
RADEON, CPU = Machine.for_arch("gfx1100", {"aiter", "flashinfer"}), Machine.for_arch("cpu")
RDNA2 = Machine.for_arch("gfx1030")
INTERPRETER = replace(CPU, interpreted=True)
F8, F8_FNUZ, F16, F32 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float16, torch.float32


def every_other(*shape, **dtype):
    return meta(*shape[:-1], 2 * shape[-1], **dtype)[..., ::2]


def padded(*shape, **dtype):
    return meta(*shape[:-1], shape[-1] + 8, **dtype)[..., :-8]


def index(length):
    return meta(length, dtype=torch.int32)


def norm(rows=4, width=64, dtype=torch.bfloat16, **given):
    return rms_norm, {"x": meta(rows, width, dtype=dtype), "weight": meta(width, dtype=dtype)} | given


def gemm(m=4, n=64, k=64, dtype=torch.bfloat16, **given):
    return linear, {"x": meta(m, k, dtype=dtype), "weight": meta(n, k, dtype=dtype)} | given


def fp8(m=4, **given):
    return fp8_linear, {"x": meta(m, 256), "weight": meta(256, 256, dtype=F8), "scale": meta(2, 2, dtype=F32)} | given


def int4(m=4, n=64, **given):
    return int_linear, {"x": meta(m, 256), "weight": meta(n, 32, dtype=torch.int32), "scale": meta(2, n)} | given


def table(**given):
    make = Tensors(torch.bfloat16, torch.bfloat16)
    return embedding.packed_embedding, embedding.example(make, 4, 64, 256, "q4_k 1x256 float16") | given


def decode(batch=4, group=4, head=128, slots=1000, keys=1000, kv_dtype=torch.bfloat16, **given):
    pool = meta(slots, 2, head, dtype=kv_dtype)
    tensors = {"q": meta(batch, 2 * group, head), "k_cache": pool, "v_cache": pool}
    return decode_attention, tensors | {"kv_indptr": index(batch + 1), "kv_indices": index(keys)} | given


def extend(**given):
    return extend_attention, decode(k=meta(4, 2, 128), v=meta(4, 2, 128), qo_indptr=index(5))[1] | given


def rope(**given):
    return qk_rope, {"q": meta(4, 2, 64), "k": meta(4, 1, 64), "cos_sin": meta(9, 64), "positions": index(4)} | given


def store(**given):
    return store_kv, dict.fromkeys(("k", "v", "k_cache", "v_cache"), meta(4, 2, 64)) | {"slots": index(4)} | given


def activation(**given):
    return act_and_mul, {"x": meta(4, 128), "kind": "silu", "out": meta(4, 64)} | given


def moe(width=64, **given):
    chosen = {"shares": meta(4, 2, dtype=F32), "ids": meta(4, 2, dtype=torch.int32)}
    return experts, {"x": meta(4, 64), "gate_up": meta(3, 2 * width, 64), "down": meta(3, 64, width), **chosen} | given


def delta():
    sizes = {"k_heads": 1, "v_heads": 1, "head": 16, "value_head": 16, "taps": 4}
    return delta_rule.delta_rule, delta_rule.example(Tensors(F16, F16), 1, **sizes)


def step(head=128, value_head=128, **given):
    return delta_step.delta_step, delta_step.example(Tensors(F16, F16), 1, 1, 2, head, value_head, "float32") | given


def sampled(module, **given):
    function = draw.draw_tokens if module is draw else penalties.penalize
    return function, module.example(Tensors(F32, F32), 1, 64) | given


def router(count):
    return choose_experts, {"logits": meta(4, count), "top_k": 2}


def refusal(route, call, machine=INSTINCT, **conditions):
    op, facts = call_of(call[0], **call[1])
    return op.routes[route].refusal(replace(facts, **conditions), machine)


# (route, just inside, just outside, the reason). A side is a call, or a call and how it is made.
BOUNDARIES = [
    ("triton", moe(), moe(down=padded(3, 64, 64)), "that are contiguous"),
    ("triton", moe(width=72), moe(width=68), "multiples of 8"),
    ("stock", (moe(), {"has_stock": True}), moe(), "a server's 16-bit experts"),
    ("triton", router(1024), router(1025), "up to 1024 experts"),
    ("aiter", norm(), (norm(), {"machine": RADEON}), "gfx942 and gfx950 only"),
    ("aiter", norm(), (norm(), {"machine": Machine.for_arch("gfx950")}), "aiter is unavailable"),
    ("aiter", norm(width=8192), norm(width=8200), "width 8200 is over 8192"),
    ("aiter", norm(width=72), norm(width=68), "no multiple of 8"),
    ("aiter", norm(rows=1), norm(rows=0), "no rows"),
    ("aiter", norm(), norm(weight=every_other(64)), "the weight is strided"),
    ("aiter", norm(dtype=F16), norm(dtype=F32), "float16 or bfloat16 throughout"),
    ("aiter", norm(residual=meta(4, 64)), norm(residual=meta(4, 64, dtype=F16)), "float16 or bfloat16 throughout"),
    ("aiter", norm(), norm(x=padded(4, 64)), "would need a copy"),
    ("aiter", norm(residual=meta(4, 64)), norm(residual=padded(4, 64)), "would need a copy"),
    *((route, norm(), (norm(), {"batch_invariant": True}), "deterministic") for route in ("aiter", "flashinfer")),
    ("flashinfer", norm(), (norm(), {"machine": RADEON}), "FlashInfer has no build"),
    ("flashinfer", norm(), norm(x=padded(4, 64)), "would need a copy"),
    ("flashinfer", norm(rows=2**25 - 1), norm(rows=2**25), "32-bit"),
    ("triton", norm(width=32768), norm(width=32769), "widths up to 32768"),
    ("triton", norm(rows=2**31 - 1), norm(rows=2**31), "under 2^31 rows"),
    ("triton", norm(x=meta(3, 4, 64)[:, :3]), norm(x=meta(3, 4, 5, 64)[:, :3, :2]), "more than two strides"),
    ("triton", norm(dtype=F32), norm(dtype=torch.float64), "do not take float64"),
    ("triton", (norm(dtype=F16), {"machine": INTERPRETER}), (norm(dtype=F16), {"machine": CPU}), "needs a GPU"),
    ("triton", (norm(dtype=F16), {"machine": INTERPRETER}), (norm(), {"machine": INTERPRETER}), "wrong for bfloat16"),
    ("aiter", gemm(k=72), gemm(k=68), "no multiple of 8"),
    *(("aiter", gemm(**{side: 8}), gemm(**{side: 0}), "an empty operand") for side in "mnk"),
    ("aiter", gemm(dtype=F16), gemm(dtype=F32), "float16 or bfloat16 throughout"),
    ("aiter", gemm(), gemm(weight=padded(64, 64)), "a strided weight or bias"),
    ("aiter", gemm(bias=meta(64)), gemm(bias=every_other(64)), "a strided weight or bias"),
    ("aiter", gemm(), gemm(x=padded(4, 64)), "the strides of x"),
    *((route, gemm(), (gemm(), {"torch_only": "why"}), "why") for route in ("aiter", "triton")),
    *((route, gemm(m=2**24 - 1), gemm(m=2**24), "rows reach 2^31 bytes") for route in ("aiter", "aiter_copy", "torch")),
    *((route, gemm(n=2**24 - 1), gemm(n=2**24), "the weight spans") for route in ("aiter", "torch")),
    ("triton", gemm(m=32, n=2**25 - 1), gemm(m=32, n=2**25), "rows reach 2^31 bytes"),
    ("triton", gemm(m=32), gemm(m=33), "1 to 32 rows"),
    ("triton", gemm(m=1), gemm(m=0), "1 to 32 rows"),
    ("triton", gemm(dtype=F16), gemm(dtype=F32), "not float32"),
    ("triton", gemm(x=padded(4, 64)), gemm(x=every_other(4, 64)), "packed along K"),
    ("triton", gemm(weight=padded(64, 64)), gemm(weight=every_other(64, 64)), "packed along K"),
    ("triton", gemm(x=meta(2, 3, 64)), gemm(x=meta(2, 4, 64)[:, :3]), "evenly spaced"),
    ("triton", fp8(m=128), fp8(m=129), "1 to 128 rows"),
    ("triton", fp8(m=1), fp8(m=0), "1 to 128 rows"),
    ("triton", fp8(), (fp8(), {"batch_invariant": True}), "deterministic"),
    ("triton", fp8(x=padded(4, 256)), fp8(x=every_other(4, 256)), "packed along K"),
    ("triton_dequantized", fp8(), fp8(weight=every_other(256, 256, dtype=F8)), "a weight and scales that are packed"),
    ("triton_dequantized", fp8(), fp8(scale=every_other(2, 2, dtype=F32)), "a weight and scales that are packed"),
    ("triton", int4(m=256), int4(m=257), "1 to 256 rows"),
    ("triton", int4(), (int4(), {"batch_invariant": True}), "deterministic"),
    ("triton", int4(m=32, n=2**25 - 1), int4(m=32, n=2**25), "rows reach 2^31 bytes"),
    ("triton_dot2", (int4(), {"machine": RADEON}), int4(), "only RDNA's"),
    *(
        ("triton_dot2", (int4(inside), {"machine": RADEON}), (int4(outside), {"machine": RADEON}), "2 to 8 rows")
        for inside, outside in ((2, 1), (8, 9))
    ),
    ("triton_dot2", (int4(x=meta(4, 256, dtype=F16)), {"machine": RDNA2}), (int4(), {"machine": RDNA2}), "float16, or"),
    ("triton", sampled(draw), sampled(draw, probs=every_other(1, 64, dtype=F32)), "packed rows of float32"),
    ("triton", sampled(penalties), sampled(penalties, counts=meta(2, 65, dtype=torch.int32)), "a count for each"),
    ("stock", (sampled(draw), {"in_server": True}), sampled(draw), "only inside a server"),
    ("triton_dequantized", int4(), int4(weight=padded(64, 32, dtype=torch.int32)), "that are contiguous"),
    ("triton_dequantized", int4(), int4(scale=padded(2, 64)), "that are contiguous"),
    ("triton_dequantized", int4(), int4(zero=padded(2, 64, dtype=torch.uint8)), "that are contiguous"),
    *(("aiter", decode(head=head), decode(head=head + 16), "is not one of AITER's") for head in (64, 128, 256)),
    ("aiter", decode(group=16), decode(group=17), "more than 16 query heads"),
    ("aiter", decode(), decode(window=1), "windows and sinks"),
    ("aiter", decode(), decode(sinks=meta(8)), "windows and sinks"),
    ("aiter", decode(kv_dtype=F8), decode(kv_dtype=F8_FNUZ), "float16 or bfloat16 throughout"),
    *(("aiter", decode(), decode(**{pool: padded(1000, 2, 128)}), "dense KV pool") for pool in ("k_cache", "v_cache")),
    ("aiter", decode(slots=2**23 - 1), decode(slots=2**23), "past AITER's limit"),
    ("aiter", decode(keys=2**27 - 256), decode(keys=2**27 - 255), "workspace offsets overflow"),
    ("aiter", decode(), decode(q=padded(4, 8, 128)), "a dense q"),
    *(("aiter", decode(**{size: 1}), decode(**{size: 0}), "not empty") for size in ("batch", "keys")),
    ("aiter", decode(), (decode(), {"kv_indices": None}), "chosen at start-up"),
    ("triton", decode(head=512), decode(head=513), "values of 513 are over our kernels' 512"),
    ("triton", *(decode(head=head, v_cache=meta(1000, 2, 512)) for head in (576, 577)), "over our kernels' 576"),
    ("stock", (delta(), {"in_backend": True}), delta(), "only inside its backend"),
    ("triton", step(), step(value_head=256), "up to 16384 values"),
    ("triton", step(head=64), step(head=96), "a power of two"),
    ("triton", step(states=meta(4, 3, 128, 128)[:, :2]), step(states=padded(4, 2, 128, 128)), "packed and aligned"),
    ("aiter", norm(), norm(shift=1.0), "gain or rounding is not this norm's"),
    ("triton", decode(slots=2**31), decode(slots=2**31 + 1), "slots in 32 bits"),
    ("triton", decode(q=padded(4, 8, 128)), decode(q=every_other(4, 8, 128)), "each head's values packed"),
    ("triton", extend(v=padded(4, 2, 128)), extend(v=every_other(4, 2, 128)), "each head's values packed"),
    ("stock", (extend(), {"in_backend": True}), extend(), "only inside its backend"),
    ("triton", rope(q=padded(4, 2, 64)), rope(q=every_other(4, 2, 64)), "packed heads"),
    ("triton", rope(), rope(cos_sin=padded(9, 64)), "a dense table"),
    ("triton", store(k=meta(4, 3, 64)[:, :2]), store(k=padded(4, 2, 64)), "each token's heads packed"),
    ("triton", store(), store(v=meta(4, 2, 64, dtype=F16)), "one shape and dtype"),
    ("triton", activation(x=padded(4, 128)), activation(x=every_other(4, 128)), "evenly spaced, packed rows"),
    ("triton", table(), table(ids=every_other(1, 4, dtype=torch.int64)[0]), "ids, a table and an output"),
    ("triton", activation(), activation(out=padded(4, 64)), "a dense output"),
]


def refusal_of(route, side):
    return refusal(route, side) if callable(side[0]) else refusal(route, side[0], **side[1])


@pytest.mark.parametrize("route, inside, outside, why", BOUNDARIES, ids=[f"{row[0]}: {row[3]}" for row in BOUNDARIES])
def test_a_refusal_begins_at_its_boundary(route, inside, outside, why):
    assert refusal_of(route, inside) is None
    assert why in (refusal_of(route, outside) or "accepted")


def reasons_in_the_source():
    """The words of each reason that a route's gate can give, around the values that it quotes."""
    for path in (ROOT / "sglang_amd_layers" / "ops").rglob("*.py"):
        for gate in ast.walk(ast.parse(path.read_text())):
            # Those left out are asked about a model or a tree of drafts, and by no route.
            left_out = "only_aiter_refusal|no_stand_ins|tree_refusal"
            names = rf"(?!{left_out})(\w+_refusal|not?_\w+|over_limit|too_many_rows|outside_\w+)"
            if isinstance(gate, ast.FunctionDef) and re.fullmatch(names, gate.name):
                statements = gate.body[bool(ast.get_docstring(gate)) :]
                texts = (node.value for part in statements for node in ast.walk(part) if isinstance(node, ast.Constant))
                yield from (text for text in texts if isinstance(text, str) and len(text.split()) > 2)


def test_every_refusal_has_a_boundary_above():
    given = [refusal_of(route, outside) for route, _, outside, _ in BOUNDARIES]
    reasons = list(reasons_in_the_source())
    assert reasons and not [reason for reason in reasons if not any(reason in one for one in given)]


@pytest.mark.parametrize(
    "arch, unchecked, trusted",
    [("gfx942", norm(), norm(dtype=F16)), ("gfx950", decode(kv_dtype=F8), decode())],
    ids=["bfloat16 norm before CDNA4", "decode on an FP8 pool"],
)
def test_what_aiters_source_shows_to_be_inexact_serves_only_once_doctor_has_passed_it(arch, unchecked, trusted):
    machine = replace(Machine.for_arch(arch, {"aiter"}), device_name="Instinct")

    def route_of(call):
        op, facts = call_of(call[0], **call[1])
        return op.choose(facts, machine).route

    assert (route_of(unchecked), route_of(trusted)) == ("triton", "aiter")
    adopt(Findings(passed={unchecked[0].__name__: ["aiter"]}))
    assert route_of(unchecked) == "aiter"
