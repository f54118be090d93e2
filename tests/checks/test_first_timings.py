"""What the first start times, and what it keeps. The timing itself needs a GPU: see test_gpu_tune.py."""

import json
from dataclasses import replace

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.checks import before_serving, plan
from sglang_amd_layers.checks.tasks import Outcome
from sglang_amd_layers.checks.tune import due_timings
from sglang_amd_layers.models.dense import dense_model
from sglang_amd_layers.models.model import FALLBACK_SHAPES, Model
from sglang_amd_layers.routing.op import Findings
from sglang_amd_layers.settings import PREFER, SKIP_CHECK, settings

RADEON = replace(Machine.for_arch("gfx1100"), device_name="a Radeon")
INSTINCT = Machine.for_arch("gfx942", {"aiter"})
FEW, MORE = "8192 x 1024, up to 4 rows", "8192 x 1024, up to 16 rows"


def pairs(machine, model=None, **findings):
    model = model or dense_model(FALLBACK_SHAPES, machine)
    stored = replace(plan.Plan.blank(machine, model.shapes), findings=Findings(**findings))
    return {(task.op, task.route, task.baseline) for task in due_timings(model, machine, stored)}


def test_ours_is_timed_against_the_route_that_would_serve():
    assert (
        pairs(RADEON) == pairs(INSTINCT, disabled={"linear": {"aiter": "it hung"}}) == {("linear", "triton", "torch")}
    )
    assert pairs(INSTINCT, passed={"linear": ["aiter"]}) == {("linear", "triton", "aiter")}
    fp8 = replace(FALLBACK_SHAPES, quantization="fp8", fp8_blocks=True)
    assert pairs(RADEON, dense_model(fp8, RADEON)) - pairs(RADEON) == {("fp8_linear", "triton_dequantized", "triton")}


def test_nothing_is_timed_that_would_build_aiter_or_could_not_be_used(monkeypatch):
    assert not pairs(INSTINCT) and not pairs(RADEON, disabled={"linear": {"triton": "wrong numbers"}})
    sites = [site for site in dense_model(FALLBACK_SHAPES, RADEON).sites if site.op == "linear"]
    deterministic = [replace(site, conditions={"torch_only": "deterministic mode"}) for site in sites]
    assert not pairs(RADEON, Model(FALLBACK_SHAPES, deterministic))
    monkeypatch.setenv(PREFER, "linear=torch")
    settings.cache_clear()
    assert not pairs(RADEON)


@pytest.fixture
def start(monkeypatch):
    """Starts with every check passing and these (status, winner) for timings. Gives the findings and those timed."""

    def run(results):
        timed = []

        def each_outcome(shapes, tasks, *_):
            timed.extend(task.case for task in tasks if task.baseline)
            ends = ((task, *results.get(task.case, ("passed", task.baseline))) for task in tasks)
            return [Outcome(task, status, winner=winner) for task, status, winner in ends]

        monkeypatch.setattr(before_serving, "each_outcome", each_outcome)
        return before_serving.findings_for_serving(RADEON, dense_model(FALLBACK_SHAPES, RADEON)), timed

    return run


def test_a_winner_is_kept_and_nothing_is_timed_twice(start):
    found, timed = start({FEW: ("passed", "triton")})
    assert found.fastest == {"linear": {FEW: "triton"}} and {FEW, MORE} < set(timed)
    assert start({}) == (found, [])


def test_a_timing_that_crashed_disables_nothing_and_one_out_of_time_is_held_again(start):
    found, _ = start({FEW: ("failed", None), MORE: ("not judged", None)})
    assert not found.fastest and not any(found.disabled.values())
    found, timed = start({MORE: ("passed", "triton")})
    assert timed == [MORE] and found.fastest == {"linear": {MORE: "triton"}}


def test_a_plan_from_before_first_timings_keeps_its_timings(start):
    with plan.editing(RADEON, Model(FALLBACK_SHAPES)) as stored:
        stored.findings.fastest = {"linear": {FEW: "triton"}}
    stored.path.write_text(json.dumps({k: v for k, v in json.loads(stored.path.read_text()).items() if k != "timed"}))
    assert start({})[0].fastest == {"linear": {FEW: "triton"}}


def test_skipping_the_check_skips_the_timing(start, monkeypatch):
    monkeypatch.setenv(SKIP_CHECK, "1")
    settings.cache_clear()
    assert start({}) == (Findings(), [])
