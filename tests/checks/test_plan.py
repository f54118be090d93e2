import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.checks import defaults, plan, quick
from sglang_amd_layers.checks.dense import dense_sites
from sglang_amd_layers.checks.model import FALLBACK_SHAPES, Model, ModelShapes
from sglang_amd_layers.checks.runner import Patience, tasks_for
from sglang_amd_layers.checks.timing import Timing
from sglang_amd_layers.checks.tune import Contest, groups_for, record_winners
from sglang_amd_layers.routing import Findings, adopt
from tests.servers import ON_THE_CPU, doubled

TINY = ModelShapes(hidden=64, intermediate=64, q_heads=2, kv_heads=1, head=32, vocab=64, dtype="float16")


@pytest.fixture
def stored():
    with plan.editing(Machine.detect(), TINY) as made:
        made.findings.barred["linear"] = {"aiter": "it hung"}
    return made


def test_a_plan_is_for_one_model_and_opens_as_editors_save_it(stored):
    stored.path.write_bytes(stored.path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert plan.load(Machine.detect(), TINY) == stored
    assert plan.load(Machine.detect(), replace(TINY, head=64)).findings == Findings()


@pytest.mark.parametrize(
    "spoil, warning",
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"findings": {"barred": 3}}), "damaged"),
        (lambda text: text.replace('"torch": "', '"torch": "0.'), "stale: torch changed"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: json.dumps(json.loads(text) | {"device": "MI300X"}), "another GPU"),
    ],
)
def test_a_stale_or_damaged_plan_is_ignored_with_a_warning(stored, caplog, spoil, warning):
    stored.path.write_text(spoil(stored.path.read_text()))
    with caplog.at_level(logging.WARNING):
        assert plan.load(Machine.detect(), TINY).findings == Findings()
    assert warning in caplog.text


def test_writers_that_start_together_lose_nothing():
    def add(op):
        with plan.editing(Machine.detect(), TINY) as mine:
            mine.findings.passed[op] = ["triton"]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, "abcdefgh"))
    assert sorted(plan.load(Machine.detect(), TINY).findings.passed) == list("abcdefgh")


@ON_THE_CPU
def test_the_quick_check_bars_a_wrong_kernel_of_ours_and_runs_once(monkeypatch):
    for name, value in doubled(PLANTED_FAULT="norm").items():
        monkeypatch.setenv(name, value)
    found = quick.findings_for_serving(Machine.detect(), TINY)
    assert [op for op, barred in found.barred.items() if barred] == ["rms_norm"]
    assert found.passed["decode_attention"] == ["triton"]
    monkeypatch.setattr(quick, "run_checks", None)
    assert quick.findings_for_serving(Machine.detect(), TINY) == found


@ON_THE_CPU
def test_a_site_that_the_plan_has_not_seen_is_checked_though_its_op_passed():
    machine = Machine.detect()
    plain, biased = (
        Model(TINY, [site for site in dense_sites(TINY, machine, names) if site.op == "linear"])
        for names in ((), {"o_proj"})
    )
    quick.findings_for_serving(machine, plain)
    before = plan.load(machine, TINY).checked
    quick.findings_for_serving(machine, biased)
    assert {*plan.load(machine, TINY).checked} - {*before} == {biased.sites[1].digest}


def test_a_kernel_left_unchecked_does_not_serve_and_is_not_stored(monkeypatch):
    monkeypatch.setattr(quick, "_PATIENCE", Patience(total=0))
    assert "not checked yet" in quick.findings_for_serving(Machine.detect(), TINY).barred["decode_attention"]["triton"]
    assert plan.load(Machine.detect(), TINY).findings == Findings()


def test_doctor_and_tune_cover_the_fp8_kernels():
    shapes = replace(FALLBACK_SHAPES, quantization="fp8", fp8_blocks=True, kv_dtype="fp8_e4m3")
    radeon = Machine.for_arch("gfx1100")
    routes = {task.route for task in tasks_for(shapes, radeon) if task.op == "fp8_linear"}
    assert routes == {"triton", "triton_dequantized", "torch"}
    timed = {(op.name, call.timing_key) for op, call in (group[0].call() for group in groups_for(shapes, radeon))}
    assert {"fp8_linear", "decode_attention"} <= {op for op, _ in timed}
    assert all(key.endswith("8-bit KV") for op, key in timed if "attention" in op)


def contest(op, ours, default="aiter", noise=0.0):
    return Contest(
        op,
        "key",
        default,
        {default: [Timing(100, noise)] * 2, "triton, more keys": [Timing(time, noise) for time in ours]},
    )


@pytest.mark.parametrize(
    "ours, noise, promoted", [((90, 90), 0, True), ((99, 99), 0, False), ((90, 90), 0.08, False), ((50, 110), 0, False)]
)
def test_ours_is_promoted_only_beyond_the_noise(ours, noise, promoted):
    record_winners([contest("linear", ours, noise=noise)], findings := Findings())
    assert (findings.fastest, findings.variations) == (
        ({"linear": {"key": "triton"}}, {"linear": {"key": "more keys"}}) if promoted else ({}, {})
    )


@pytest.mark.parametrize(
    "prefill, barred, backend", [(80, {}, "triton"), (120, {}, "aiter"), (120, {"aiter": "it hung"}, "triton")]
)
def test_aiters_backend_yields_if_it_is_barred_or_loses_both_phases(prefill, barred, backend):
    findings = Findings(barred={"extend_attention": barred})
    record_winners([contest("decode_attention", (80, 80)), contest("extend_attention", (prefill, prefill))], findings)
    adopt(findings)
    assert defaults.attention_backend(Machine.for_arch("gfx942", {"aiter"}), FALLBACK_SHAPES).backend == backend
