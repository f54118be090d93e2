"""`doctor` against an AITER that misbehaves, and the server that then follows its plan."""

import json

import pytest

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.settings import HOOKS
from tests import checkpoints
from tests.servers import NO_INTERPRETER, ON_THE_CPU, cli, serve, token_prompts
from tests.support import doubled, slow

pytestmark = ON_THE_CPU


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.seeded(tmp_path_factory.mktemp("model"))


def instinct(fault, arch="gfx942"):
    return doubled("strict", REHEARSE_ROUTES_ONLY=arch, AITER_DOUBLE_FAULT=fault, **NO_INTERPRETER)


def doctor(model, fault, *flags, arch="gfx942"):
    # Only a planted hang is to meet the limit, however busy the machine is.
    timeouts = "--timeout", 60 if fault.endswith("hang") else 1200
    result = cli(
        "doctor", "--model", model, "--json", *timeouts, *flags, env=instinct(fault, arch) | {"HF_TOKEN": "hf_secret"}
    )
    assert result.returncode == 0 and "hf_secret" not in result.stdout, result.stderr
    routes = json.loads(result.stdout)["routes"]
    return {(row["op"], row["library"]): (row["status"], row["detail"]) for row in routes if row["status"] != "passed"}


@pytest.mark.parametrize(
    "fault, op, detail",
    [
        ("rmsnorm:abort", "rms_norm", "aborted (SIGABRT)"),
        slow("gemm:hang", "linear", "hung for 60 s"),
        slow("decode:wrong", "decode_attention", "wrong numbers: 1.00% RMS error"),
        slow("prefill:wrong", "extend_attention", "wrong numbers: 1.00% RMS error"),
    ],
)
def test_a_faulty_route_is_disabled_and_no_other(model, fault, op, detail):
    ((subject, (status, why)),) = doctor(model, fault).items()
    assert (subject, status) == ((op, "aiter"), "barred") and why.startswith(detail)


@pytest.mark.full
def test_one_percent_shows_in_bfloat16_too(model):
    assert list(doctor(model, "rmsnorm:wrong", "--dtype", "bfloat16", arch="gfx950")) == [("rms_norm", "aiter")]


@pytest.mark.full
def test_n6_it_disables_aiters_inexact_kernels_which_were_no_defaults(model):
    disabled = doctor(model, "", "--dtype", "bfloat16", "--kv-cache-dtype", "fp8_e4m3", "--strict")
    assert list(disabled) == [("decode_attention", "aiter"), ("rms_norm", "aiter")]


@pytest.mark.full
def test_strict_fails_where_a_default_route_is_disabled(model):
    result = cli("doctor", "--model", model, "--strict", env=instinct("gemm:wrong"))
    assert result.returncode == 1 and "Disabled, though a default here: linear on aiter." in result.stderr


@pytest.mark.full
def test_a_hybrid_is_refused_from_a_failure_of_its_delta_rule_until_a_pass(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "qwen3_5")
    env = doubled(INTERPRET_HYBRIDS="1", SGLANG_AMD_LAYERS_STOCK=",".join({*HOOKS} - {"linear_attention"}))
    failed = cli("doctor", "--model", model, "--json", env=env | {"PLANTED_FAULT": "delta rule"})
    assert failed.returncode == 1 and "gated delta net failed" in json.loads(failed.stdout)["verdict"]["why"][0]
    passed = cli("doctor", "--model", model, "--json", env=env)
    assert passed.returncode == 0 and json.loads(passed.stdout)["verdict"]["starts"]


@pytest.mark.parametrize("fault", ["worker killed at once", slow("worker killed in a check")])
def test_a_killed_worker_leaves_the_machine_unjudged(fault):
    result = cli("doctor", env=doubled(PLANTED_FAULT=fault, **NO_INTERPRETER))
    assert result.returncode == 2 and "the worker was killed" in result.stderr
    assert "This machine could not be judged" in result.stdout


@pytest.mark.full
def test_a_time_out_during_a_build_is_not_judged(model):
    ((status, why),) = doctor(model, "gemm:build", "--build-timeout", 10).values()
    assert status == "not judged" and why.startswith("still compiling")


@pytest.mark.full
@pytest.mark.parametrize(
    "fault, op", [("rmsnorm:abort", "rms_norm"), ("gemm:hang", "linear"), ("rmsnorm:wrong", "rms_norm")]
)
def test_the_server_then_serves_correctly(model, tmp_path, fault, op):
    doctor(model, fault)
    with serve(model, log=tmp_path / "server.log", env=instinct(fault)) as server:
        assert server.error(load_reference(model), token_prompts(5, 40)).within(parity.DRIFT_BOUNDS["float16"])
        routes = server.routes()
    assert {name: routes[name] for name in ("rms_norm", "linear")} == {
        "rms_norm": {"aiter"},
        "linear": {"aiter"},
        op: {"torch"},
    }


def test_it_exits_1_where_the_plugin_would_be_shut_out():
    result = cli("doctor", env={"SGLANG_PLUGINS": "other", **NO_INTERPRETER})
    assert result.returncode == 1 and "SGLANG_PLUGINS=other,amd_layers" in result.stdout
