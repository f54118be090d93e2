import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import make_dataclass, replace
from unittest.mock import MagicMock

import pytest
import torch
from filelock import FileLock

from sglang_amd_layers import Machine
from sglang_amd_layers.checks import before_serving, plan
from sglang_amd_layers.checks.runner import Timeouts, tasks_for
from sglang_amd_layers.checks.tasks import Outcome, Task
from sglang_amd_layers.checks.timing import Timing, time_replays
from sglang_amd_layers.checks.tune import Ranking, groups_for, record_winners
from sglang_amd_layers.kernels.norm import NormConfig
from sglang_amd_layers.models.dense import dense_model, dense_sites
from sglang_amd_layers.models.model import FALLBACK_SHAPES, Model, ModelShapes
from sglang_amd_layers.routing.op import Findings, adopt
from sglang_amd_layers.server import defaults
from sglang_amd_layers.settings import CACHE, settings
from tests.servers import ON_THE_CPU
from tests.support import doubled

TINY = ModelShapes(hidden=64, intermediate=64, q_heads=2, kv_heads=1, head=32, vocab=64, dtype="float16")


@pytest.fixture(autouse=True)
def no_deadline(monkeypatch):
    """A busy machine must not fail a test."""
    monkeypatch.setattr(before_serving, "_TIMEOUTS", Timeouts(task=1200))
    monkeypatch.setattr(plan, "LOCK_SECONDS", 1200)


@pytest.fixture
def stored():
    with plan.editing(Machine.detect(), Model(TINY)) as made:
        made.findings.disabled["linear"] = {"aiter": "it hung"}
        made.findings.passed["linear"] = ["torch"]
    return made


def test_a_plan_is_for_one_model_and_opens_as_editors_save_it(stored):
    stored.path.write_bytes(stored.path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert plan.load(Machine.detect(), Model(TINY)) == stored
    assert plan.load(Machine.detect(), Model(replace(TINY, head=64))).findings == Findings(
        disabled=stored.findings.disabled
    )


@pytest.mark.parametrize(
    "spoil, warning",
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"findings": {"barred": 3}}), "damaged"),
        (lambda text: text.replace("{", '{"more": ' + "[" * 10**5 + "]" * 10**5 + ",", 1), "nested too deeply"),
        (lambda text: text + " " * 2**24, "over 16 MiB"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: json.dumps(json.loads(text) | {"device": "MI300X"}), "another GPU"),
    ],
)
def test_a_damaged_plan_is_ignored_with_a_warning(stored, caplog, spoil, warning):
    stored.path.write_text(spoil(stored.path.read_text()))
    with caplog.at_level(logging.WARNING):
        assert plan.load(Machine.detect(), Model(TINY)).findings == Findings()
        assert plan.load(Machine.detect(), Model(replace(TINY, head=64))).findings == Findings()
    assert caplog.text.count(warning) == 2


@pytest.mark.parametrize("changed", ["kernels", "triton", "sglang", "aiter", "torch", "sglang-amd-layers"])
def test_an_upgrade_voids_passes_and_no_disabling(pretend, caplog, changed):
    pretend("gfx942", "strict")
    with plan.editing(Machine.detect(), Model(TINY)) as made:
        made.findings.disabled["rms_norm"] = {"aiter": "it hung", "triton": "it aborted"}
        made.findings.passed["linear"] = ["triton"]
        made.versions[changed] = "an older one"
    for shapes in (TINY, FALLBACK_SHAPES):
        assert plan.load(Machine.detect(), Model(shapes)).findings == Findings(disabled=made.findings.disabled)
    assert f"stale: {changed} changed" in caplog.text


def test_a_disabling_outlasts_a_start_without_its_library(pretend, monkeypatch):
    pretend("gfx942", "strict")
    with plan.editing(Machine.detect(), Model(TINY)) as made:
        made.findings.disabled["rms_norm"] = {"aiter": "it hung"}
    with plan.editing(replace(Machine.detect(), libraries={}), Model(TINY)) as without:
        without.findings.passed["linear"] = ["triton"]
    assert plan.load(Machine.detect(), Model(TINY)).findings.disabled == made.findings.disabled


def test_a_new_field_of_the_shapes_loses_no_plan(stored):
    grown = make_dataclass("Grown", [("experts", int, 0)], bases=(ModelShapes,), frozen=True)
    assert plan.load(Machine.detect(), Model(grown(**vars(TINY)))).findings == stored.findings


def test_sites_that_passed_weaker_checks_are_checked_again(stored):
    older = json.loads(stored.path.read_text()) | {"checked": ["a site"]}
    del older["edition"]
    stored.path.write_text(json.dumps(older))
    assert plan.load(Machine.detect(), Model(TINY)) == stored


def test_ctrl_c_keeps_what_was_found(monkeypatch):
    tasks = [Task(index, op, "case", "aiter") for index, op in enumerate(("linear", "rms_norm", "decode_attention"))]

    def interrupted(*_):
        yield from (Outcome(tasks[0], "passed"), Outcome(tasks[1], "failed", "wrong"))
        raise KeyboardInterrupt

    monkeypatch.setattr(plan, "each_outcome", interrupted)
    with pytest.raises(KeyboardInterrupt):
        plan.check_and_keep(Machine.detect(), Model(TINY), tasks, Timeouts(), lambda count: None, pytest.fail)
    found = plan.load(Machine.detect(), Model(TINY)).findings
    assert found.passed == {"linear": ["aiter"], "rms_norm": []} and list(found.disabled["rms_norm"]) == ["aiter"]


def findings_with_every_check_passing(monkeypatch):
    monkeypatch.setattr(
        before_serving, "each_outcome", lambda shapes, tasks, *_: [Outcome(task, "passed") for task in tasks]
    )
    return before_serving.findings_for_serving(Machine.detect(), dense_model(TINY, Machine.detect()))


def test_a_server_says_which_lock_it_waits_for_and_goes_on_without_it(stored, monkeypatch, caplog):
    monkeypatch.setattr(plan, "LOCK_SECONDS", 1)
    found = []
    server = threading.Thread(target=lambda: found.append(findings_with_every_check_passing(monkeypatch)))
    with FileLock(lock := stored.path.with_suffix(".lock")), caplog.at_level(logging.INFO):
        server.start()
        # The limit only keeps a failure from hanging.
        server.join(120)
        assert found
    assert f"Waiting up to 1 s for {lock}" in caplog.text
    assert found[0].disabled["linear"] == {"aiter": "it hung"} and found[0].passed["rms_norm"] == ["triton"]


def test_a_plan_that_cannot_be_saved_does_not_stop_a_server(tmp_path, monkeypatch, caplog):
    (tmp_path / "a file").touch()
    monkeypatch.setenv(CACHE, str(tmp_path / "a file" / "cache"))
    settings.cache_clear()
    assert findings_with_every_check_passing(monkeypatch).passed["rms_norm"] == ["triton"]
    assert "could not be saved" in caplog.text and CACHE in caplog.text


def test_writers_that_start_together_lose_nothing():
    def add(op):
        with plan.editing(Machine.detect(), Model(TINY)) as mine:
            mine.findings.passed[op] = ["triton"]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, "abcdefgh"))
    assert sorted(plan.load(Machine.detect(), Model(TINY)).findings.passed) == list("abcdefgh")


@ON_THE_CPU
def test_the_quick_check_disables_a_wrong_kernel_of_ours_and_runs_once(monkeypatch):
    for name, value in doubled(PLANTED_FAULT="norm").items():
        monkeypatch.setenv(name, value)
    machine = Machine.detect()
    model = Model(TINY, [site for site in dense_sites(TINY, machine) if site.op in ("rms_norm", "linear")])
    found = before_serving.findings_for_serving(machine, model)
    assert [op for op, disabled in found.disabled.items() if disabled] == ["rms_norm"]
    assert found.passed["linear"] == ["triton"]
    monkeypatch.setattr(before_serving, "each_outcome", None)
    assert before_serving.findings_for_serving(machine, model) == found


@ON_THE_CPU
def test_a_site_that_the_plan_has_not_seen_is_checked_though_its_op_passed():
    machine = Machine.detect()
    plain, biased = (
        Model(TINY, [site for site in dense_sites(TINY, machine, names) if site.op == "linear"])
        for names in ((), {"o_proj"})
    )
    before_serving.findings_for_serving(machine, plain)
    before = plan.load(machine, Model(TINY)).checked
    before_serving.findings_for_serving(machine, biased)
    assert {*plan.load(machine, Model(TINY)).checked} - {*before} == {biased.sites[1].digest}


def test_a_kernel_left_unchecked_does_not_serve_and_is_not_stored(monkeypatch):
    monkeypatch.setattr(before_serving, "_TIMEOUTS", Timeouts(total=0))
    assert (
        "not checked yet"
        in before_serving.findings_for_serving(Machine.detect(), dense_model(TINY, Machine.detect())).disabled[
            "decode_attention"
        ]["triton"]
    )
    assert plan.load(Machine.detect(), Model(TINY)).findings == Findings()


def test_doctor_and_tune_cover_the_fp8_kernels():
    shapes = replace(FALLBACK_SHAPES, quantization="fp8", fp8_blocks=True, kv_dtype="fp8_e4m3")
    radeon = Machine.for_arch("gfx1100")
    routes = {task.route for task in tasks_for(dense_model(shapes, radeon), radeon) if task.op == "fp8_linear"}
    assert routes == {"triton", "triton_dequantized", "torch"}
    timed = {
        (op.name, call.timing_key)
        for op, call in ((group[0].op, group[0].call()) for group in groups_for(dense_model(shapes, radeon), radeon))
    }
    assert {"fp8_linear", "decode_attention"} <= {op for op, _ in timed}
    assert all(key.endswith("8-bit KV") for op, key in timed if "attention" in op)


def ranking(op, ours, default="aiter", noise=0.0):
    return Ranking(
        op,
        "key",
        default,
        {default: [Timing(100, noise)] * 2, "triton, more keys": [Timing(time, noise) for time in ours]},
        {"triton, more keys": [NormConfig(2, 1)] * 2},
    )


@pytest.mark.parametrize(
    "ours, noise, promoted", [((90, 90), 0, True), ((99, 99), 0, False), ((90, 90), 0.08, False), ((50, 110), 0, False)]
)
def test_ours_is_promoted_only_beyond_the_noise(ours, noise, promoted):
    record_winners([ranking("linear", ours, noise=noise)], findings := Findings())
    assert (findings.fastest, findings.configs) == (
        ({"linear": {"key": "triton"}}, {"linear": {"key": [{"block_m": 2, "warps": 1}]}}) if promoted else ({}, {})
    )


@pytest.mark.parametrize(
    "prefill, disabled, backend", [(80, {}, "triton"), (120, {}, "aiter"), (120, {"aiter": "it hung"}, "triton")]
)
def test_aiters_backend_yields_if_it_is_disabled_or_loses_both_phases(prefill, disabled, backend):
    findings = Findings(disabled={"extend_attention": disabled})
    record_winners([ranking("decode_attention", (80, 80)), ranking("extend_attention", (prefill, prefill))], findings)
    adopt(findings)
    assert (
        defaults.attention_backend(
            Machine.for_arch("gfx942", {"aiter"}), dense_model(FALLBACK_SHAPES, Machine.detect())
        ).backend
        == backend
    )


@ON_THE_CPU
def test_a_route_is_warmed_up_on_the_stream_that_captures_it(monkeypatch):
    """With no GPU, torch's streams and graphs are stood in for by records of which one is current."""
    current, used = [None], []

    @contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    for name in ("CUDAGraph", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "Event", lambda **options: MagicMock(elapsed_time=lambda end: 1.0))
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "stream", on)
    for _ in range(2):
        time_replays([lambda: used.append(current[-1])])
    assert len(set(used)) == 1
