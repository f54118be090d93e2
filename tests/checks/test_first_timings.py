"""What the first start times, and what it keeps. The timing itself needs a GPU: see test_gpu_tune.py."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from sglang_amd_layers import Machine
from sglang_amd_layers.checks import before_serving, plan
from sglang_amd_layers.checks.first_timings import due_timings
from sglang_amd_layers.checks.runner import OUT_OF_TIME
from sglang_amd_layers.checks.tasks import Outcome
from sglang_amd_layers.checks.tune import repeats_exactly
from sglang_amd_layers.models.dense import dense_model
from sglang_amd_layers.models.model import FALLBACK_SHAPES, Model
from sglang_amd_layers.models.sites import Site
from sglang_amd_layers.ops.gemm.linear import LINEAR
from sglang_amd_layers.routing.op import Findings, adopt
from sglang_amd_layers.settings import PREFER, SKIP_CHECK, settings
from tests.support import meta

RADEON = replace(Machine.for_arch("gfx1100"), device_name="a Radeon")
INSTINCT = Machine.for_arch("gfx942", {"aiter"})
FEW, MORE = "8192 x 1024, up to 4 rows", "8192 x 1024, up to 16 rows"


def due(machine, model=None, **findings):
    model = model or dense_model(FALLBACK_SHAPES, machine)
    stored = replace(plan.Plan.blank(machine, model.shapes), findings=Findings(**findings))
    return list(due_timings(model, machine, stored))


def pairs(machine, model=None, **findings):
    """(op, a rival route, the default)"""
    tasks = due(machine, model, **findings)
    return {(task.op, rival, task.route) for task in tasks for rival in task.rivals if ", " not in rival}


def test_every_format_is_tuned_with_one_row_and_the_heaviest_first():
    format = {"dtype": "float16", "format": "int4 1x128 float16 zero_point"}
    sites = [
        Site("light", "int_linear", format | {"n": 8192, "k": 1024}, count=2),
        Site("heavy", "int_linear", format | {"n": 1024, "k": 1024}, count=64),
        Site("experts", "experts", format | {"experts": 8, "top_k": 2, "hidden": 256, "width": 128}),
    ]
    tasks = due(RADEON, Model(FALLBACK_SHAPES, sites))
    assert [(task.case.split(" in ")[0], task.case.split(", ")[-1]) for task in tasks[:4]] == [
        ("1024 x 1024", "up to 1 rows"),
        ("8192 x 1024", "up to 1 rows"),
        ("8 x 256 x 128", "one token"),
        ("1024 x 1024", "up to 4 rows"),
    ]
    assert all(sum(", " in rival for rival in task.rivals) == 3 for task in tasks[:4])
    assert (tasks[3].route, tasks[3].rivals[0]) == ("triton_dot2", "triton")
    without = due(RADEON, Model(FALLBACK_SHAPES, sites), disabled={"int_linear": {"triton_dot2": "wrong numbers"}})
    assert without[3].route == "triton" and "dot2" not in str(without)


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
    """Starts with every check passing, and these fields in timings' outcomes. Gives the findings and those timed."""

    def run(results):
        timed = []

        def each_outcome(shapes, tasks, *_):
            timed.extend(task.case for task in tasks if task.rivals)
            return [Outcome(task, **{"status": "passed"} | results.get(task.case, {})) for task in tasks]

        monkeypatch.setattr(before_serving, "each_outcome", each_outcome)
        return before_serving.findings_for_serving(RADEON, dense_model(FALLBACK_SHAPES, RADEON)), timed

    return run


def test_a_winner_serves_with_its_config_and_nothing_is_timed_twice(start):
    call = LINEAR.call(x=meta(3, 1024), weight=meta(8192, 1024))
    config = LINEAR.choose(call, RADEON, "triton").config.candidates()["more programs"]
    found, timed = start({FEW: {"winner": "triton", "configs": [asdict(config)]}})
    assert found.fastest == {"linear": {FEW: "triton"}} and {FEW, MORE} < set(timed)
    assert start({}) == (found, [])
    adopt(found)
    assert LINEAR.choose(call, RADEON).config == config


@pytest.mark.parametrize("first", [{"status": "failed"}, {"status": "not judged", "detail": OUT_OF_TIME}], ids=str)
def test_a_timing_that_crashed_or_was_not_reached_disables_nothing_and_holds_up_no_later_start(start, first):
    found, _ = start({FEW: first})
    assert not found.fastest and not any(found.disabled.values())
    assert start({}) == (found, [])


def test_a_timing_that_lacked_memory_is_held_again(start):
    start({MORE: {"status": "not judged", "detail": "not enough free GPU memory"}})
    found, timed = start({MORE: {"winner": "triton"}})
    assert timed == [MORE] and found.fastest == {"linear": {MORE: "triton"}}


def test_a_plan_from_before_first_timings_keeps_its_timings(start):
    with plan.editing(RADEON, Model(FALLBACK_SHAPES)) as stored:
        stored.findings.fastest = {"linear": {FEW: "triton"}}
    stored.path.write_text(json.dumps({k: v for k, v in json.loads(stored.path.read_text()).items() if k != "timed"}))
    assert start({})[0].fastest["linear"][FEW] == "triton"


def test_skipping_the_check_skips_the_timing(start, monkeypatch):
    monkeypatch.setenv(SKIP_CHECK, "1")
    settings.cache_clear()
    assert start({}) == (Findings(), [])


def test_a_candidate_that_is_wrong_now_and_then_is_found():
    results = iter([torch.ones(4)] * 30 + [torch.tensor([1, 1, torch.nan, 1])] + [torch.ones(4)] * 99)
    assert not repeats_exactly(lambda: next(results)) and repeats_exactly(lambda: next(results))
