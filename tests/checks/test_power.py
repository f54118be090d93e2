"""`doctor`'s own inputs and comparison, against faults that a kernel could really have."""

import sys
from dataclasses import replace

import pytest
import torch

from sglang_amd_layers import Machine
from sglang_amd_layers.checks.cases import all_cases
from sglang_amd_layers.checks.compare import expected_of, mismatch, outputs_of
from sglang_amd_layers.checks.tasks import Task
from sglang_amd_layers.models.dense import dense_model
from sglang_amd_layers.models.model import ModelShapes
from tests.support import DEVICE, ROOT

TINY = ModelShapes(hidden=256, intermediate=256, q_heads=2, kv_heads=1, head=64, vocab=64, qk_norm=True)
ATTENTION = ("decode_attention", "extend_attention")


@pytest.fixture(autouse=True)
def every_op_is_ours(pretend):
    """On an NVIDIA target, FP8 layers, RoPE and the KV write stay on SGLang's code."""
    if DEVICE == "cuda":
        pretend("gfx1100")


def cases_of(op, **shapes):
    model = dense_model(replace(TINY, **shapes), Machine.detect())
    return [case for case in all_cases(model, Machine.detect()) if case.op.name == op]


def problem_with(case, run):
    arguments = case.arguments(DEVICE)
    expected = expected_of(case.op, arguments)
    return mismatch(case.op, outputs_of(case.op, run(case.op.function, **arguments), arguments), expected)


def sound(op, **arguments):
    return op(**arguments, route="torch")


def ignoring(name, value=None):
    """With `value`, only where the argument has it: the model's own setting must show the fault."""

    def run(op, **arguments):
        if name in arguments and (value is None or arguments[name] == value):
            del arguments[name]
        return sound(op, **arguments)

    return run


def keeping_keys(part):
    def run(op, kv_indptr, kv_indices, **arguments):
        kept = [slots[part] for slots in kv_indices.split(kv_indptr.diff().tolist())]
        bounds = torch.tensor([0, *map(len, kept)], device=DEVICE).cumsum(0)
        return sound(op, kv_indptr=bounds, kv_indices=torch.cat(kept), **arguments)

    return run


def wrong_past_40_requests(op, **arguments):
    result, first_rows = sound(op, **arguments), arguments.get("qo_indptr", range(len(arguments["q"])))
    result[first_rows[40] if len(first_rows) > 40 else len(result) :] *= 1.1
    return result


def squares_in_float16(op, x, weight, eps=1e-6, residual=None):
    total = x.float() + (0 if residual is None else residual.float())
    normed = total * (total.half().square().float().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return normed.to(x.dtype) if residual is None else (normed.to(x.dtype), total.to(x.dtype))


def per_tensor_scale_ignored(op, weight, **arguments):
    scale = torch.ones_like(weight.scale) if weight.scale.numel() == 1 else weight.scale
    return sound(op, weight=weight._replace(scale=scale), **arguments)


def wrong_from_41_to_127_rows(op, **arguments):
    return sound(op, **arguments) * (1.1 if 40 < len(arguments["x"]) < 128 else 1)


def negative_slots_wrap_around(op, **arguments):
    if "slots" in arguments:
        arguments["slots"] = arguments["slots"] % len(arguments["k_cache"])
    return sound(op, **arguments)


FP8 = {"quantization": "fp8", "fp8_blocks": True}
FAULTS = {
    "bias dropped": ("linear", {}, ignoring("bias")),
    "FP8 bias dropped": ("fp8_linear", FP8, ignoring("bias")),
    "eps ignored": ("rms_norm", {}, ignoring("eps")),
    "squares in float16": ("rms_norm", {"dtype": "float16"}, squares_in_float16),
    "interleaved taken for neox": ("qk_rope", {}, ignoring("neox")),
    "per-tensor scale ignored": ("fp8_linear", FP8, per_tensor_scale_ignored),
    "FP8 wrong from 41 rows": ("fp8_linear", FP8, wrong_from_41_to_127_rows),
    "window of 4096 ignored": ("extend_attention", {"window": 4096}, ignoring("window", 4096)),
    "negative slots in RoPE": ("qk_rope", {}, negative_slots_wrap_around),
    "negative slots in the KV write": ("store_kv", {}, negative_slots_wrap_around),
} | {
    f"{name}, {op}": (op, shapes, run)
    for op in ATTENTION
    for name, shapes, run in [
        ("K's scale ignored", {"kv_dtype": "fp8_e4m3"}, ignoring("k_scale")),
        ("V's scale ignored", {"kv_dtype": "fp8_e4m3"}, ignoring("v_scale")),
        ("cap of 50 ignored", {"logit_cap": 50.0}, ignoring("logit_cap", 50)),
        ("last cached key dropped", {}, keeping_keys(slice(-1))),
        ("wrong past 4,096 keys", {}, keeping_keys(slice(4096))),
        ("wrong past 40 requests", {}, wrong_past_40_requests),
    ]
}


@pytest.mark.parametrize("fault", FAULTS)
def test_doctor_sees(fault):
    op, shapes, faulty = FAULTS[fault]
    seen_on = next((case for case in cases_of(op, **shapes) if problem_with(case, faulty)), None)
    assert seen_on and problem_with(seen_on, sound) is None


def test_a_comparison_of_nothing_is_an_error():
    case = cases_of("qk_rope")[0]
    outputs = outputs_of(case.op, None, {"a name that is not listed": torch.ones(4)})
    assert "nothing was compared" in mismatch(case.op, outputs, outputs)


def code_run_by(function):
    """The functions of ops and kernels that a call goes through."""
    seen, folders = set(), tuple(str(ROOT / "sglang_amd_layers" / name) for name in ("ops", "kernels"))
    sys.setprofile(lambda frame, event, argument: seen.add(frame.f_code))
    try:
        function()
    finally:
        sys.setprofile(None)
    return {code for code in seen if code.co_filename.startswith(folders)}


def test_every_op_has_an_oracle_that_shares_no_code_with_its_routes():
    from sglang_amd_layers.checks.cases import option_sites, site_cases
    from sglang_amd_layers.ops import all_ops

    # Only SGLang's kernels serve the delta rule. Its torch route is their oracle, and is itself held to transformers.
    for op in (op for op in all_ops().values() if op.name != "delta_rule"):
        assert op.examples.oracle and op.examples.options, op.name
        for site in option_sites(op.name, "float16"):
            arguments = site_cases(site, (2, 4), shrink=1)[0].arguments(DEVICE)
            oracle = code_run_by(lambda: op.examples.oracle(arguments))  # noqa: B023
            route = code_run_by(lambda: sound(op.function, **arguments))  # noqa: B023
            assert oracle and route and not oracle & route
            assert not any("/kernels/" in code.co_filename for code in oracle)


@pytest.mark.parametrize(
    "route, detail",
    [
        (lambda x, *rest: torch.empty_like(x), "NaN or infinity"),
        (lambda x, weight, *rest: (torch.rms_norm(x, weight.shape, weight, 1e-5), weight.neg_())[0], "changed its"),
    ],
    ids=["output never written", "input overwritten"],
)
def test_a_route_cannot_pass_by_luck_or_at_its_inputs_cost(monkeypatch, route, detail):
    from sglang_amd_layers.checks.worker import judge
    from sglang_amd_layers.ops.norm import RMS_NORM

    monkeypatch.setitem(RMS_NORM.routes, "torch", replace(RMS_NORM.routes["torch"], run=route))
    outcome = judge(Task(0, "rms_norm", "norm", "torch"), cases_of("rms_norm", dtype="float32")[0])
    assert outcome.status == "failed" and detail in outcome.detail
