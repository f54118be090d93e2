"""What is said of a mixture-of-experts checkpoint before its weights are read."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.checks import before_serving
from sglang_amd_layers.checks.plan import Plan
from sglang_amd_layers.preflight.ask import describe
from sglang_amd_layers.preflight.description import Request
from sglang_amd_layers.server.defaults import attention_backend
from tests import configs
from tests.configs import FORMATS

pytestmark = pytest.mark.usefixtures("forked_describer")
RADEON, MI300X, MI355X = (
    Machine.for_arch(*host) for host in [["gfx1100"], ["gfx942", {"aiter"}], ["gfx950", {"aiter"}]]
)


def described(folder, method, *flags, model="Qwen3-30B-A3B", machine=RADEON, **changes):
    changes |= {"num_hidden_layers": 2} | ({"quantization_config": method} if method else {})
    return describe(Request(configs.write(folder, model, **changes), machine, list(flags)))


def experts_of(description):
    assert description.verdict.starts, description.verdict.why
    (site,) = (site for site in description.model.sites if site.op == "experts")
    return site


@pytest.mark.parametrize(
    "method, flags, facts",
    [
        (None, ["--tp-size", "2"], {"experts": 128, "width": 384, "ranks": 1}),
        (None, ["--quantization", "fp8"], {"format": "fp8 1x0 float32"}),
        (FORMATS["fp8"], [], {"format": "fp8 128x128 float32", "down_format": "fp8 128x128 float32"}),
        (FORMATS["awq"], ["--tp-size", "2", "--ep-size", "2"], {"experts": 64, "width": 768, "ranks": 2}),
        # A rank's 192 inputs end inside a group of 128.
        (
            FORMATS["awq"],
            ["--tp-size", "4"],
            {"width": 192, "format": "int4 1x128 float16 zero_point", "down_format": "int4 1x64 float16 zero_point"},
        ),
        (FORMATS["gptq act-order"], [], {"format": "int4 1x128 float16", "top_k": 1}),
        (FORMATS["gptq"] | {"dynamic": {r"+:.*\.experts\.": {"bits": 8}}}, [], {"format": "int8 1x128 float16"}),
    ],
)
def test_the_experts_site(tmp_path, method, flags, facts):
    assert experts_of(described(tmp_path, method, *flags)).facts.items() >= facts.items()


@pytest.mark.parametrize(
    "method",
    [FORMATS["awq"] | {"modules_to_not_convert": ["experts"]}, FORMATS["gptq"] | {"dynamic": {"-:.*experts.*": {}}}],
)
def test_experts_that_a_checkpoint_skips_stay_in_16_bits(tmp_path, method):
    site = experts_of(described(tmp_path, method))
    assert not site.stock and "format" not in site.facts


@pytest.mark.parametrize(
    "method, flags, message",
    [
        (FORMATS["gptq"] | {"dynamic": {r"+:.*experts.*down_proj": {"bits": 8}}}, [], "projections differ in format"),
        (FORMATS["gptq"] | {"dynamic": {r"+:.*experts": {"bits": 2}}}, [], "2 bits"),
        (FORMATS["gptq, MLP only"] | {"desc_act": True}, ["--tp-size", "2"], "act-order"),
        (FORMATS["awq"], ["--tp-size", "16"], "--ep-size"),
        (FORMATS["awq gemv"] | {"modules_to_not_convert": ["self_attn"]}, [], "packed as gemv"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(tmp_path, method, flags, message):
    description = described(tmp_path, method, *flags)
    assert description.certain and not description.verdict.starts and message in " ".join(description.verdict.why)


@pytest.mark.parametrize(
    "machine, stock", [(RADEON, ""), (RADEON, "all"), (MI355X, "")], ids=["ours", "stock", "aiter"]
)
def test_gpt_oss_is_refused_in_another_dtype_than_it_is_stored_in(tmp_path, monkeypatch, machine, stock):
    monkeypatch.setenv("SGLANG_AMD_LAYERS_STOCK", stock)
    in_16_bits = {"model": "gpt-oss-20b", "quantization_config": None}
    verdict = described(tmp_path, None, "--dtype", "float16", machine=machine, **in_16_bits).verdict
    assert not verdict.starts and "Use --dtype bfloat16" in " ".join(verdict.why)


@pytest.mark.parametrize(
    "model, form, machine, is_ours",
    [
        ("Qwen3-30B-A3B", None, MI300X, False),
        ("Qwen3-30B-A3B", "fp8", MI300X, False),
        ("Qwen3-30B-A3B", "fp8 tensor", MI300X, False),
        ("Qwen3-30B-A3B", "compressed fp8", MI300X, False),
        ("Qwen3-30B-A3B", "awq", MI300X, True),
        ("gpt-oss-20b", None, MI300X, True),
        ("gpt-oss-20b", None, MI355X, False),
    ],
    ids=lambda value: value.target.name if isinstance(value, Machine) else None,
)
def test_aiter_keeps_what_it_serves_and_is_checked_first(tmp_path, model, form, machine, is_ours):
    description = described(tmp_path, FORMATS.get(form), model=model, machine=machine)
    assert (experts_of(description).stock is None) == is_ours
    assert all(site.stock for site in description.model.sites if site.op == "choose_experts")
    tasks, _ = before_serving.due_library_tasks(
        description.model, machine, Plan.blank(machine, description.model.shapes), {}
    )
    due = {task.op for task in tasks if task.route == "aiter"}
    assert "choose_experts" in due and ("experts" in due) != is_ours
    assert ("fp8_linear" in due) == ("fp8" in (form or ""))


def test_aiter_is_checked_at_the_width_that_sglang_pads_blocks_to(tmp_path):
    """A rank's share is 192 wide."""
    site = experts_of(described(tmp_path, FORMATS["fp8"], "--tp-size", "4", machine=MI300X))
    assert site.calls_aiter and site.facts.items() >= {"width": 256, "down_format": "fp8 128x128 float32"}.items()


def test_mla_gets_our_attention_beside_aiter_unless_asked_otherwise(tmp_path):
    model = described(tmp_path, None, model="DeepSeek-V2-Lite", machine=MI300X).model
    assert [attention_backend(MI300X, model, asked).backend for asked in (None, "aiter")] == ["triton", "aiter"]


@pytest.mark.parametrize("form, message", [("awq", "AWQ experts cannot run"), ("gptq", "gptq experts")])
def test_with_our_experts_off_what_sglang_would_misread_is_refused(tmp_path, monkeypatch, form, message):
    monkeypatch.setenv("SGLANG_AMD_LAYERS_STOCK", "experts")
    assert message in " ".join(described(tmp_path, FORMATS[form]).verdict.why)


def test_the_list_of_models_that_scale_their_experts_themselves_is_whole():
    """They give the factor to their experts, and have a branch for other GPUs than NVIDIA's that multiplies by it."""
    package, found = Path(find_spec("sglang").origin).parent, set()
    for path in (path for path in package.glob("srt/models/**/*.py") if "routed_scaling_factor" in path.read_text()):
        for block in (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)):
            branches = (node for node in ast.walk(block) if isinstance(node, ast.If))
            off_nvidia = (branch.body[0] for branch in branches if "not _is_cuda" in ast.unparse(branch.test))
            if any("self.routed_scaling_factor" in ast.unparse(first) for first in off_nvidia):
                found.add(block.name)
    source = Path(find_spec("sglang_amd_layers.layers.moe.scaling").origin).read_text()
    (listed,) = (node.value for node in ast.parse(source).body if isinstance(node, ast.Assign))
    assert found == set(ast.literal_eval(listed))
