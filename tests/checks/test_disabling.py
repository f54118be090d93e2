"""No route serves before its check, and one that failed stays out until it passes the same calls."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.checks import before_serving, plan, retry, runner
from sglang_amd_layers.checks.cases import all_cases
from sglang_amd_layers.checks.runner import Timeouts
from sglang_amd_layers.checks.tasks import Outcome
from sglang_amd_layers.checks.worker import judge
from sglang_amd_layers.cli.doctor import check_routes
from sglang_amd_layers.models.dense import dense_sites
from sglang_amd_layers.models.model import Model, ModelShapes
from sglang_amd_layers.models.sites import Site
from sglang_amd_layers.ops import all_ops
from sglang_amd_layers.ops.attention.aiter_attention import ATTENTION_OPS
from sglang_amd_layers.ops.quantization.linear import MLA_READS_WEIGHTS, stock_fp8_reason
from sglang_amd_layers.routing.op import Findings, adopt
from sglang_amd_layers.server import defaults
from sglang_amd_layers.settings import CACHE
from tests.released.stored import FORMAT1
from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU
NARROW = ModelShapes(hidden=64, intermediate=64, q_heads=2, kv_heads=1, head=64, vocab=64, dtype="float16")
WIDE = replace(NARROW, hidden=192)
NORM = "rms_norm", "aiter"

# Every kernel is defined now, before a fixture turns Triton's interpreter off.
all_ops()


@pytest.fixture
def instinct(pretend, monkeypatch):
    """An MI300X with AITER's double. Its checks run in this process, and are listed in what this gives."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    pretend("gfx942", "strict")
    judged = []

    def each_outcome(model, tasks, timeouts, gpu=0):
        # As in the child, where a bar keeps no route from being tried.
        adopt(Findings())
        cases = all_cases(model, Machine.detect()) if tasks else []
        for task in tasks:
            judged.append(task)
            yield judge(task, cases[task.index])

    for module in (plan, before_serving, retry):
        monkeypatch.setattr(module, "each_outcome", each_outcome)
    return judged


def only(shapes, *ops):
    return Model(shapes, [site for site in dense_sites(shapes, Machine.detect()) if site.op in ops])


def doctor(model):
    rows = check_routes(model, Machine.detect(), Timeouts(), [])
    return {(row["op"], row["library"]): row["status"] for row in rows}


def disabled(shapes, machine=None):
    return {
        (op, library) for op, library, _ in retry.disabled_in(plan.load(machine or Machine.detect(), Model(shapes)))
    }


def backend_of(model):
    """On the card itself. A CPU that is routed as one always gets ours."""
    machine = Machine.detect()
    return defaults.attention_backend(replace(machine, hardware=machine.target), model).backend


@pytest.fixture
def wide_norm_failed(instinct, monkeypatch):
    monkeypatch.setenv("AITER_DOUBLE_FAULT", "rmsnorm:wrong:192")
    assert doctor(only(WIDE, "rms_norm"))[NORM] == "barred"


def test_a_disabling_holds_for_every_model_on_that_gpu_only(wide_norm_failed):
    for change in ({"vocab": 128}, {"kv_dtype": "fp8_e4m3"}, {"dtype": "bfloat16"}, {"hidden": 64}):
        assert disabled(replace(WIDE, **change)) == {NORM}
    assert not disabled(WIDE, replace(Machine.detect(), device_name="another card"))


@pytest.mark.parametrize("shapes", [NARROW, WIDE], ids=["another model", "other calls under the same plan"])
def test_only_a_pass_of_the_calls_that_failed_lifts_it(wide_norm_failed, monkeypatch, shapes):
    easier = replace(only(NARROW, "rms_norm"), shapes=shapes)
    assert doctor(easier)[NORM] == "barred" and disabled(shapes) == {NORM}
    assert "aiter" not in before_serving.findings_for_serving(Machine.detect(), easier).passed["rms_norm"]
    monkeypatch.delenv("AITER_DOUBLE_FAULT")
    assert doctor(easier)[NORM] == "passed" and not disabled(WIDE)


def test_the_calls_outlast_an_upgrade_and_a_run_without_the_library(wide_norm_failed, monkeypatch):
    with plan.editing(Machine.detect(), Model(WIDE)) as stored:
        stored.versions |= {"torch": "2.10.0", "aiter": "0.1.1"}
    with plan.editing(Machine.detect(), Model(WIDE)) as renewed:
        renewed.findings.passed["linear"] = ["torch"]
    assert doctor(replace(only(NARROW, "rms_norm"), shapes=WIDE))[NORM] == "barred"
    monkeypatch.delenv("AITER_DOUBLE_FAULT")
    retry.retry(replace(Machine.detect(), libraries={}), only(WIDE), (), Timeouts(), pytest.fail)
    assert disabled(WIDE) == {NORM}


def test_calls_that_cannot_be_made_again_keep_their_disabling(wide_norm_failed, monkeypatch):
    monkeypatch.delenv("AITER_DOUBLE_FAULT")
    with plan.editing(Machine.detect(), Model(WIDE)) as stored:
        stored.failures[0].sites[0].facts["from a later release"] = 1
    assert doctor(only(NARROW, "rms_norm"))[NORM] == "barred"


def test_a_released_plans_disabling_carries_over_until_its_own_shapes_pass(instinct, monkeypatch):
    shutil.copytree(FORMAT1 / "plans", Path(os.environ[CACHE], "plans"))
    (source,) = (FORMAT1 / "plans").iterdir()
    monkeypatch.setenv("AITER_DOUBLE_FAULT", f"rmsnorm:wrong:{json.loads(source.read_text())['shapes']['hidden']}")
    assert disabled(NARROW) == {NORM} and doctor(only(NARROW, "rms_norm"))[NORM] == "barred"
    assert Path(os.environ[CACHE], "plans", source.name).read_bytes() == source.read_bytes()
    monkeypatch.delenv("AITER_DOUBLE_FAULT")
    assert doctor(only(NARROW, "rms_norm"))[NORM] == "passed" and not disabled(NARROW)


def test_a_first_start_checks_aiter_once_for_each_call(instinct, monkeypatch):
    monkeypatch.setenv("AITER_DOUBLE_FAULT", "rmsnorm:wrong:192")
    machine, narrow = Machine.detect(), replace(only(NARROW, "rms_norm"), shapes=WIDE)
    assert before_serving.findings_for_serving(machine, narrow).passed["rms_norm"] == ["aiter"]
    instinct.clear()
    before_serving.findings_for_serving(machine, narrow)
    assert not instinct
    assert (
        "wrong numbers"
        in before_serving.findings_for_serving(machine, only(WIDE, "rms_norm")).disabled["rms_norm"]["aiter"]
    )


@pytest.mark.parametrize("fault, backend", [("", "aiter"), ("decode:wrong", "triton"), ("prefill:wrong", "triton")])
def test_aiters_backend_is_checked_before_it_is_chosen(instinct, monkeypatch, fault, backend):
    monkeypatch.setenv("AITER_DOUBLE_FAULT", fault)
    machine, model = Machine.detect(), only(NARROW, "decode_attention", "extend_attention")
    adopt(before_serving.findings_for_serving(machine, model))
    assert [backend_of(one) for one in (model, None)] == [backend] * 2


def subjects_due(model, **asked_backends):
    machine = Machine.detect()
    needed, _ = before_serving.due_library_tasks(model, machine, plan.load(machine, model), asked_backends)
    return {task.subject for task in needed}


def test_a_start_builds_and_disables_nothing_that_would_not_serve(instinct):
    unchecked = only(replace(NARROW, dtype="bfloat16", kv_dtype="fp8_e4m3"), "rms_norm", *ATTENTION_OPS)
    attention = only(NARROW, "decode_attention")
    assert not subjects_due(unchecked) and not subjects_due(attention, decode="triton", prefill="triton")
    assert subjects_due(unchecked, decode="aiter") == subjects_due(attention) == {("decode_attention", "aiter")}


def test_fp8_layers_that_are_left_to_aiter_are_checked_and_so_is_ours(instinct):
    model = only(replace(WIDE, hidden=128, intermediate=128, quantization="fp8", fp8_blocks=True), "fp8_linear")
    of_mla = replace(model, sites=[replace(site, stock=MLA_READS_WEIGHTS) for site in model.sites])
    machine = Machine.for_arch("gfx942", {"aiter"})
    for one in (model, of_mla):
        needed, _ = before_serving.due_library_tasks(one, machine, plan.Plan.blank(machine, one.shapes), {})
        assert {task.subject for task in needed} == {("fp8_linear", "aiter")}
    ours, _ = before_serving.due_tasks(model, machine, plan.Plan.blank(machine, model.shapes))
    assert {task.site for task in ours} == {site.digest for site in model.sites}


def test_a_pass_with_a_small_kv_pool_is_none_for_a_huge_one():
    machine = Machine.for_arch("gfx1100")
    small = Model(NARROW, [site for site in dense_sites(NARROW, machine) if site.op == "decode_attention"])
    stored = plan.Plan.blank(machine, small.shapes)
    stored.record([Outcome(task, "passed") for task in runner.tasks_for(small, machine)], small)
    needed, _ = before_serving.due_tasks(huge := replace(small, huge_pool=True), machine, stored)
    assert needed and all(all_cases(huge, machine)[task.index].tensors.huge_pool for task in needed)


def test_the_delta_net_is_checked():
    facts = {"dtype": "float16", "k_heads": 1, "v_heads": 2, "head": 64, "value_head": 64, "taps": 4}
    assert subjects_due(Model(NARROW, [Site("linear attention", "delta_rule", facts)])) == {("delta_rule", "stock")}


def test_ours_serves_while_aiter_is_unjudged_and_the_next_start_tries_again(pretend, monkeypatch):
    pretend("gfx942", "strict")
    for name in ("_TIMEOUTS", "_LIBRARY_TIMEOUTS"):
        monkeypatch.setattr(before_serving, name, Timeouts(total=0))
    machine, model = Machine.detect(), only(NARROW, "linear", "decode_attention")
    adopt(found := before_serving.findings_for_serving(machine, model))
    assert found.disabled["linear"]["aiter"].startswith("not checked yet")
    assert backend_of(model) == "triton"
    adopt(plan.load(machine, model).findings)
    assert subjects_due(model) == {("linear", "aiter"), ("decode_attention", "aiter")}


def test_a_model_that_could_not_be_described_gets_none_of_aiters_routes(instinct):
    machine = Machine.detect()
    adopt(found := before_serving.findings_without_a_model(machine))
    with_aiter = {op.checked_as for op in all_ops().values() if "aiter" in op.routes}
    assert with_aiter and all("aiter" in found.disabled[op] for op in with_aiter)
    assert backend_of(None) == "triton" and not stock_fp8_reason(machine)
    assert not disabled(NARROW)
