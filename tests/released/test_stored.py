"""What commit 4b65cd5 stored opens whole, and what it printed is still printed."""

import json
import os
import shutil
from pathlib import Path

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.accuracy.gsm8k import records
from sglang_amd_layers.accuracy.validation import report
from sglang_amd_layers.checks import plan
from sglang_amd_layers.models.model import ModelShapes
from sglang_amd_layers.settings import CACHE
from tests.released.stored import FORMAT1, assert_keeps_the_format, released
from tests.servers import NO_INTERPRETER, ON_THE_CPU, cli
from tests.support import doubled

INSTINCT = doubled("strict", REHEARSE_ROUTES_ONLY="gfx942", **NO_INTERPRETER)


@pytest.fixture
def old_plan(pretend):
    """A plan is for one set of versions, so it is given today's. Its name and all else stay as they were."""
    pretend("gfx942", "strict")
    (source,) = (FORMAT1 / "plans").iterdir()
    stored = json.loads(source.read_text())
    stored["versions"] = plan.Plan.blank(Machine.detect(), ModelShapes(**stored["shapes"])).versions
    path = Path(os.environ[CACHE], "plans", source.name)
    path.parent.mkdir()
    path.write_text(json.dumps(stored))
    return path


@ON_THE_CPU
def test_explain_follows_an_old_plans_disabling_and_timing(old_plan):
    answer = json.loads(cli("explain", "--model", FORMAT1, "--json", env=INSTINCT).stdout)
    assert_keeps_the_format("explain-with-plan", answer)
    # The reason is given in other words.
    earlier = json.loads(json.dumps(released("explain-with-plan")).replace("barred by", "disabled by"))
    now, then = ({layer["name"]: layer for layer in one["layers"]} for one in (answer, earlier))
    assert "disabled" in now["norm"]["decode"]["rejected"]["aiter"]
    assert now["qkv_proj"]["decode"]["why"] == "fastest when tuned here"
    assert all(now[name].items() >= then[name].items() for name in ("norm", "qkv_proj", "lm_head"))
    # Without Triton, SGLang's kernel cannot run either, so the "stock" that 4b65cd5 gave here was wrong.
    for phase in ("decode", "prefill"):
        assert now["attention"][phase]["route"] == "torch"
        assert now["attention"][phase]["rejected"] == then["attention"][phase]["rejected"]


@ON_THE_CPU
def test_doctor_keeps_an_old_plans_timing(old_plan):
    before = json.loads(old_plan.read_text())
    result = cli("doctor", "--model", FORMAT1, "--json", env=INSTINCT | {"AITER_DOUBLE_FAULT": "rmsnorm:wrong"})
    assert_keeps_the_format("doctor", json.loads(result.stdout))
    after = json.loads(old_plan.read_text())
    assert (after["format"], after["shapes"]) == (1, before["shapes"])
    assert all(
        after["findings"][kind]["linear"] == before["findings"][kind]["linear"]
        for kind in before["findings"]
        if kind != "variations"
    )
    assert list(after["findings"]["barred"]["rms_norm"]) == ["aiter"]


@ON_THE_CPU
def test_a_plan_named_after_a_config_without_its_defaults_is_still_found(old_plan, tmp_path):
    """Without `head_dim`, 4b65cd5 took heads of 512 / 8, and SGLang takes Qwen3's default of 128."""
    config = json.loads((FORMAT1 / "config.json").read_text()) | {"hidden_size": 512}
    del config["head_dim"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = json.loads(old_plan.read_text())
    stored["shapes"]["hidden"] = 512
    plan.Plan.blank(Machine.detect(), ModelShapes(**stored["shapes"])).path.write_text(json.dumps(stored))
    answer = json.loads(cli("explain", "--model", tmp_path, "--json", env=INSTINCT).stdout)
    assert answer["shapes"]["head"] == 128 and "disabled" in answer["layers"][0]["decode"]["rejected"]["aiter"]


def test_explain_gives_the_released_answer_for_qwen3_8b():
    # Our GEMM takes more rows than it did at 4b65cd5, and its reason for leaving a prefill says how many.
    then = json.loads(json.dumps(released("explain")).replace("takes 1 to 16 rows", "takes 1 to 32 rows"))
    now = json.loads(
        cli("explain", "--model", then["model"], "--arch", "gfx1201", "--json", cwd=FORMAT1.parents[2]).stdout
    )
    assert all(now[key] == value for key, value in then.items() if key != "layers")
    *earlier, penalties, sampler = now["layers"]
    assert all(new.items() >= old.items() for new, old in zip(earlier, then["layers"], strict=True))
    assert (penalties["name"], sampler["name"]) == ("penalties", "sampler")


def test_old_records_open_whole(tmp_path):
    path = Path(shutil.copy(FORMAT1 / "records.jsonl", tmp_path))
    header, *lines = map(json.loads, path.read_bytes().splitlines())
    assert [vars(record) for record in records.read(path, header).values()] == lines


def test_an_old_report_can_still_be_written_as_markdown():
    assert report.as_markdown(released("validate")).startswith("# model: passed")


def test_a_lost_key_or_a_changed_type_is_noticed():
    then = released("gsm8k")
    for now in ({key: then[key] for key in then if key != "invalid"}, then | {"accuracy": "0.0"}):
        with pytest.raises(AssertionError):
            assert_keeps_the_format("gsm8k", now)
