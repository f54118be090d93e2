import json
import os
import re
import shlex
import sys
import tomllib

import pytest

from tests import configs
from tests.servers import PROBLEMS
from tests.servers import in_process as run
from tests.support import ROOT, slow

pytestmark = pytest.mark.usefixtures("forked_describer")
QWEN3_8B = ROOT / "benchmark" / "qwen3-8b"


def layers(*flags, model=QWEN3_8B):
    result = run("explain", "--model", model, "--json", *flags)
    assert result.exit_code == 0, result.output
    return {layer["name"]: layer for layer in json.loads(result.stdout)["layers"]}


def variant(folder, encoding="utf-8", **changes):
    config = json.loads((QWEN3_8B / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding=encoding, newline="\r\n")
    return folder


@pytest.mark.parametrize("command", ["serve", "explain", "doctor", "tune", "report", "routes", "gsm8k", "validate"])
def test_help(command):
    result = run(command, "--help")
    assert result.exit_code == 0 and "Usage:" in result.stdout


def test_version():
    released = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version").stdout == f"sglang-amd-layers {released}\n"


def test_explain_on_an_instinct():
    found = layers("--arch", "mi355x")
    assert [found[name]["prefill"]["route"] for name in ("norm", "gate_up_proj", "attention")] == ["aiter"] * 3
    assert found["attention"]["decode"]["evidence"] == "read from source"
    assert (found["gate_up_proj"]["limit_tokens"], found["attention"]["limit_tokens"]) == (43691, 2**21)
    assert layers("--arch", "gfx950", "--tp", 2)["gate_up_proj"]["limit_tokens"] == 87382
    assert "not installed" in layers("--arch", "gfx950", "--no-aiter")["attention"]["decode"]["rejected"]["aiter"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    assert layers("--arch", "gfx1201", model=variant(tmp_path, encoding)) == layers("--arch", "gfx1201")


def test_explain_says_what_stays_on_stock(tmp_path):
    found = layers("--arch", "gfx1100", model=configs.write(tmp_path, "Qwen3-Next"))
    assert [found[layer]["decode"]["route"] for layer in ("MoE experts", "linear attention")] == ["triton", "stock"]


@pytest.mark.parametrize(
    "arch, routes", [("gfx1100", ["triton", "triton_dequantized"]), ("gfx942", ["stock", "stock"])]
)
def test_explain_on_fp8(tmp_path, arch, routes):
    model = configs.write(tmp_path, form="fp8")
    assert [layers("--arch", arch, model=model)["o_proj"][phase]["route"] for phase in ("decode", "prefill")] == routes


def test_the_manual_shows_real_output_of_explain(monkeypatch):
    monkeypatch.chdir(ROOT)
    command = 'explain --model benchmark/qwen3-8b --arch "RX 7900 XTX"'
    assert (
        f"$ sglang-amd {command}\n{run(*shlex.split(command)).stdout}"
        in (ROOT / "docs/reference/commands.md").read_text()
    )


def test_serve_prints_the_plan_and_the_exact_command():
    flags = ["--port", "9000", "--served-model-name", "a b; $(c)"]
    result = run("serve", "--dry-run", "--arch", "MI325X", "--model-path", QWEN3_8B, "--cuda-graph-max-bs=2048", *flags)
    assert "SGLANG_USE_AITER: 1\nAttention backend: aiter" in result.stdout
    launch = [sys.executable, "-m", "sglang.launch_server", "--amd-layers", "--model-path", str(QWEN3_8B)]
    assert shlex.split(result.stdout.splitlines()[-1]) == [*launch, "--cuda-graph-max-bs-decode=2048", *flags]


def test_serve_says_that_the_variable_locks_the_server():
    printed = run(*DRY_RUN, SGLANG_API_KEY="sk-of-the-server").stdout
    assert "SGLANG_API_KEY is set, so this server asks for a key" in printed and "sk-of" not in printed


@pytest.mark.parametrize(
    "flags, env, norm, attention",
    [
        ([], {}, "triton", "aiter"),
        (["--dtype", "float16"], {}, "aiter", "aiter"),
        (["--kv-cache-dtype", "fp8_e4m3"], {}, "triton", "triton"),
        (["--attention-backend", "triton"], {}, "triton", "triton"),
        (
            ["--dtype", "float16", "--attention-backend", "triton", "--enable-deterministic-inference"],
            {},
            "triton",
            "stock",
        ),
        (["--decode-attention-backend", "triton"], {}, "triton", "triton"),
        (["--dtype", "float16", "--kv-cache-dtype", "bfloat16"], {}, "aiter", "stock"),
        slow(["--dtype", "float16"], {"SGLANG_USE_AITER": "0"}, "triton", "triton"),
        slow([], {"SGLANG_AMD_LAYERS_STOCK": "norm"}, "stock", "aiter"),
    ],
)
def test_a_dry_run_shows_the_routes_for_its_flags_and_variables(flags, env, norm, attention):
    result = run("serve", QWEN3_8B, "--dry-run", "--arch", "MI300X", *flags, **env)
    rows = {cells[0]: cells[1] for cells in map(re.compile(r"\s{2,}").split, result.stdout.splitlines()) if cells[1:]}
    assert (result.exit_code, rows["norm"], rows["attention"]) == (0, norm, attention)
    assert result.stdout.splitlines()[1] == "Verdict: starts, and fits in 192 GiB."


DRY_RUN = ["serve", QWEN3_8B, "--dry-run", "--arch", "gfx1100"]


@pytest.mark.parametrize(
    "words, env, message",
    [
        (["explain", "--model", QWEN3_8B, "--arch", "gfx12o1"], {}, "Did you mean gfx1201"),
        (["explain", "--model", QWEN3_8B, "--tp", 3], {}, "cannot be split over 3 ranks"),
        (["explain", "--model", "./nowhere"], {}, "does not exist"),
        (["explain", "--model", ROOT / "README.md"], {}, "not valid JSON"),
        (["serve", "--port", 9000], {}, "Name the model first"),
        (["serve", QWEN3_8B, "--arch", "gfx1100"], {}, "needs --dry-run"),
        ([*DRY_RUN, "--attention-backend", "flashinfer"], {}, "needs an NVIDIA GPU"),
        ([*DRY_RUN, "--no-such-flag"], {}, "unrecognized arguments: --no-such-flag"),
        ([*DRY_RUN, "--kv-cache-dtype", "fp8"], {}, "invalid choice: 'fp8'. Did you mean fp8_e4m3 or fp8_e5m2?"),
        ([*DRY_RUN, "--dtype", "FP16"], {}, "Did you mean float16?"),
        ([*DRY_RUN, "--dtype", "bf16"], {}, "Did you mean bfloat16?"),
        (["serve", QWEN3_8B, "--attention-backend", "trition"], {}, "Did you mean triton?"),
        (["explain", "--model", QWEN3_8B, "--kv-cache-dtype", "fp8"], {}, "Did you mean fp8_e4m3 or fp8_e5m2?"),
        ([*DRY_RUN, "--apikey", "sk-mistyped"], {}, "unrecognized arguments: --apikey ***\n"),
        (["routes", "--api-key", "sk-two\nlines"], {}, "The key in --api-key has a character"),
        (["routes", "--host", "http://me:word@localhost"], {}, "error: --host holds a login"),
        ([*DRY_RUN, "--weight-cache-mode", "daemon"], {}, "gets none of our layers"),
        ([*DRY_RUN, "--context-length", "900000"], {}, "context_length"),
        ([*DRY_RUN, "--use-ray"], {}, "Leave --use-ray out"),
        ([*DRY_RUN, "--enable-hierarchical-cache"], {}, "needs sgl_kernel"),
        ([*DRY_RUN, "--memory-gib", "nan"], {}, "such as 24"),
        ([*DRY_RUN, "--memory-gib", "12"], {}, "no room for a KV cache"),
        ([*DRY_RUN, "--memory-gib", "0.5"], {}, "no room for a KV cache"),
        (["serve", "./nowhere", *DRY_RUN[2:]], {}, "nowhere"),
        (["serve", QWEN3_8B, "--memory-gib", "24"], {}, "needs --dry-run"),
        (DRY_RUN, {"SGLANG_USE_AITER": "1"}, "Unset it to serve without AITER"),
        (DRY_RUN, {"SGLANG_PLUGINS": "other"}, "Set SGLANG_PLUGINS=other,amd_layers"),
        (DRY_RUN, {"SGLANG_PLATFORM": "other"}, "Unset it"),
    ],
)
def test_mistakes_get_one_line_with_the_fix(words, env, message):
    result = run(*words, **env)
    assert result.exit_code == 2 and message in result.stderr and result.stderr.count("\n") == 1


def test_serve_does_not_let_sglang_try_flags_that_it_has_refused(monkeypatch):
    started = []
    monkeypatch.setattr(os, "execv", lambda program, command: started.append(command))
    result = run("serve", QWEN3_8B, "--kv-cache-dtype", "fp8")
    assert result.exit_code == 2 and "Did you mean fp8_e4m3" in result.stderr and not started


def test_an_output_folder_that_takes_no_files_gets_one_line(tmp_path):
    """Root may write to a read-only folder, but nobody to one that was removed while it is open."""
    folder = os.open(tmp_path, os.O_RDONLY)
    tmp_path.rmdir()
    result = run("validate", QWEN3_8B, "--data-path", PROBLEMS, "--output", f"/proc/self/fd/{folder}")
    os.close(folder)
    assert result.exit_code == 2 and re.fullmatch("error: Cannot write.*--output.\n", result.stderr)


@pytest.mark.parametrize("groups", [None, {"all": None}, {"all": {"input_activations": {"a": 1}, "weights": None}}])
def test_nulls_in_a_quantization_config_get_an_answer(tmp_path, groups):
    method = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    result = run("serve", variant(tmp_path, quantization_config=method), *DRY_RUN[2:])
    assert result.exit_code == 2 and re.fullmatch("error: .*\n", result.stderr), result.output


def test_a_fault_of_our_own_does_not_exit_as_a_failed_check(monkeypatch):
    monkeypatch.setattr("sglang_amd_layers.accuracy.gsm8k.dataset.load_problems", None)
    result = run("gsm8k")
    assert result.exit_code == 2 and "TypeError" in result.stderr
