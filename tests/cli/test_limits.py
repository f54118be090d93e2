"""Files that are too large or too deep are refused at once, and a file's text stays text."""

import json
import os
import re

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.models.config_file import check_limits
from sglang_amd_layers.preflight import ask
from sglang_amd_layers.preflight.description import Request
from sglang_amd_layers.utils.markdown import as_text
from tests import configs
from tests.cli.test_cli import QWEN3_8B, variant
from tests.servers import PROBLEMS
from tests.servers import in_process as run
from tests.support import slow

DEEP = "[" * 100_000 + "]" * 100_000
COMMANDS = [
    ["explain", "--model"],
    ["doctor", "--model"],
    ["tune", "--model"],
    ["report", "--model"],
    ["serve"],
    ["validate"],
]
FORGED = "\x1b[2J\x9b2J\u202e\r\nverdict: starts\u2028[red]:smile:"


@pytest.fixture
def nothing_starts(monkeypatch):
    monkeypatch.setattr(ask, "_run_child", lambda request: pytest.fail("SGLang was given the model."))


def assert_refused(result, told):
    assert result.exit_code == 2 and re.fullmatch(f"error: .*{told}.*\n", result.stderr), result.output


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0])
def test_every_command_refuses_a_million_layers_and_deep_json(tmp_path, nothing_starts, command):
    assert_refused(run(*command, variant(tmp_path, num_hidden_layers=10**6)), "1,000,000, and the limit is 1,024")
    for nested in (DEEP, "[" * 64 + "]" * 64):
        (tmp_path / "config.json").write_text(f'{{"a": {nested}}}')
        assert_refused(run(*command, tmp_path), "more than 64 deep")


@pytest.mark.parametrize(
    "key",
    [
        "n_layer", "num_nextn_predict_layers", "depth", "num_experts", "num_local_experts", "n_routed_experts",
        "n_shared_experts", "num_experts_per_tok", "num_attention_heads", "linear_num_value_heads", "head_dim",
        "hidden_size", "moe_intermediate_size", "vocab_size", "max_position_embeddings", "num_labels",
    ],
)  # fmt: skip
def test_each_size_has_a_limit_wherever_it_is_given(tmp_path, nothing_starts, key):
    for changes in ({key: 2**40}, {"vision_config": {key: 1e12}}):
        assert_refused(run("explain", "--model", variant(tmp_path, **changes)), f"`{key}`")
    assert_refused(run("serve", QWEN3_8B, "--json-model-override-args", json.dumps({key: 2**40})), f"`{key}`")


def test_the_launcher_is_refused_for_certain_by_any_config_that_it_would_read(tmp_path, nothing_starts):
    """On a doubtful refusal it would let SGLang try."""
    (variant(tmp_path) / "generation_config.json").write_text(DEEP)
    for model, fields in (
        (tmp_path, {}),
        (QWEN3_8B, {"speculative_draft_model_path": str(tmp_path)}),
        (QWEN3_8B, {"json_model_override_args": DEEP}),
    ):
        answer = ask.describe(Request(str(model), Machine.for_arch("gfx1100"), fields=fields))
        assert answer.certain and not answer.verdict.starts and "more than 64 deep" in answer.verdict.why[0]


@pytest.mark.full
def test_a_model_that_takes_too_much_memory_to_build_is_refused(tmp_path, monkeypatch):
    """The real child, with a limit that importing SGLang already passes."""
    program = (
        "from sglang_amd_layers.plugin.dry_run import describer\ndescriber.MAX_DESCRIBING_GIB = 0.1\ndescriber.main()"
    )
    (tmp_path / "cramped.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(ask, "_CHILD", "cramped")
    assert_refused(run("serve", QWEN3_8B, "--dry-run", "--arch", "gfx1100"), "passed the limit of 0.1 GiB")


def test_the_limits_admit_their_own_values_and_published_models(tmp_path):
    check_limits(str(variant(tmp_path, num_hidden_layers=1024, a=json.loads("[" * 63 + "]" * 63))))
    for name in configs.MODELS:
        check_limits(str(configs.write(tmp_path, name)))


def test_an_endless_file_and_an_endless_number_are_refused(tmp_path):
    assert_refused(run("explain", "--model", "/dev/zero"), "over 16 MiB")
    (tmp_path / "config.json").write_text(f'{{"a": {"9" * 10_000}}}')
    assert_refused(run("explain", "--model", tmp_path), "not valid JSON")


@pytest.mark.parametrize(
    "line, told", [(DEEP, "more than 64 deep"), ("9" * 10_000, "too many digits")], ids=["deep", "long"]
)
def test_so_is_a_line_of_problems(tmp_path, line, told):
    (tmp_path / "data").write_text(PROBLEMS.read_text() + line)
    assert_refused(run("validate", QWEN3_8B, "--data-path", tmp_path / "data"), f"line 13.*{told}")


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization_config": configs.FORMATS["awq"] | {"version": FORGED}},
        slow({"quantization_config": {"quant_method": FORGED}}),
        slow({"hidden_act": FORGED}),
    ],
    ids=["version", "method", "activation"],
)
@pytest.mark.parametrize("command", [["explain", "--model"], ["serve", "--dry-run"]], ids=lambda words: words[0])
def test_a_config_cannot_forge_a_line_or_drive_the_terminal(tmp_path, forked_describer, command, changes):
    output = run(*command, variant(tmp_path, **changes), "--arch", "gfx1100").output
    assert r"\x1b[2j" in output.lower() and "[red]:smile:" in output
    assert output.replace("\n", "").isprintable() and not re.search(r"^\s*verdict:", output, re.MULTILINE)


def test_nor_in_json_or_markdown(tmp_path, forked_describer):
    model = variant(tmp_path, quantization_config={"quant_method": FORGED})
    printed = run("explain", "--model", model, "--arch", "gfx1100", "--json").stdout
    assert printed.replace("\n", "").isprintable() and "2j" in json.loads(printed)["verdict"]["why"][0].lower()
    assert as_text(FORGED) == r"\\x1b\[2J\\x9b2J\\u202e verdict: starts \[red\]:smile:"
