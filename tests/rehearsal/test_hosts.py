"""The real SGLang starts on hosts as people have them."""

import json

import pytest

from tests import configs
from tests.rehearsal import hosts
from tests.rehearsal.hosts import QWEN3_8B
from tests.servers import ON_THE_CPU, cli, simulated_gpu
from tests.support import slow

pytestmark = ON_THE_CPU
CARD = {"REHEARSE_MEMORY_GIB": "24"}


@pytest.mark.xdist_group("desktop")
class TestARadeonBesideAnIntegratedGpu:
    """GPU 1 is inside the Ryzen. The image has a system ROCm, vLLM and AITER."""

    @pytest.fixture(scope="class")
    @staticmethod
    def host(start, tmp_path_factory):
        variables = hosts.system_rocm(tmp_path_factory.mktemp("rocm"), gfx1100=24, gfx1036=0.5)
        variables |= hosts.beside(1, "gfx1036") | CARD
        probes = ["all_reduce", "jit", "norm_errors", "fp8_writes"]
        return start("gfx1100", "strict", probes=probes, image=[hosts.VLLM], **variables)

    def test_memory_is_sized_for_the_card(self, host):
        assert 16 < 24 * host["memory"][0] < 23

    def test_all_reduce_is_not_aiters_while_that_is_off(self, host):
        assert (host["use_aiter"], host["all_reduce"]) == (False, "sglang")

    def test_hipcc_alone_starts_no_build_and_pips_ninja_is_found(self, host):
        assert host["jit"] == {"compiles": False, "finds_ninja": True}

    def test_every_norm_is_right_beside_vllm(self, host):
        assert isinstance(host["norm_errors"], dict), host["norm_errors"]
        assert max(host["norm_errors"].values()) < 1e-5

    def test_writes_to_an_fp8_pool_saturate(self, host):
        assert host["fp8_writes"] == {}


def test_strix_halo_gets_no_more_than_its_gpu_can_allocate(start):
    assert start("gfx1151", probes=["free_gib"], **hosts.shared_memory(62, 125, 120))["free_gib"] == 62


@pytest.mark.full
@pytest.mark.parametrize(
    "split, carved_out, gib",
    [((96, 30, 26), None, 96), ((64, 62, 20), 64, 64), ((128, 125, 100), 0.5, 100), ((62, 125, 40), None, 40)],
    ids=["carve-out", "even split", "a limit above the host's memory", "busy host"],
)
def test_strix_halos_other_splits(start, tmp_path, split, carved_out, gib):
    variables = hosts.shared_memory(*split, carved_out, tmp_path if carved_out else None)
    assert start("gfx1151", probes=["free_gib"], **variables)["free_gib"] == gib


@pytest.mark.full
@pytest.mark.parametrize("split, fits", [((62, 125, 120), False), ((96, 30, 26), True)], ids=["shared", "carve-out"])
def test_the_verdict_on_strix_halo_counts_the_gpus_memory(tmp_path, split, fits):
    model = configs.write(tmp_path, "Llama-70B", num_hidden_layers=40)
    result = cli("explain", "--model", model, "--json", env=simulated_gpu("gfx1151", **hosts.shared_memory(*split)))
    verdict = json.loads(result.stdout)["verdict"]
    assert 62 < verdict["weights_gib"] < 80 and verdict["fits"] is fits, verdict


@pytest.mark.full
def test_a_radeon_behind_an_integrated_gpu_is_not_taken_for_that(start):
    variables = hosts.beside(0, "gfx1150") | CARD
    host = start("gfx1100", None, "--base-gpu-id", "1", probes=["identity", "handed_down"], **variables)
    assert (host["identity"]["target"], host["identity"]["pads_weights"]) == ("gfx1100", False)
    assert host["handed_down"]["SGLANG_AMD_LAYERS_GPU"] == "1" and 16 < 24 * host["memory"][0] < 23


@pytest.mark.parametrize(
    "arch, ranks, given, protocol",
    [
        slow("gfx1201", 2, "", "Simple"),
        slow("gfx1201", 2, "LL", "LL"),
        slow("gfx1201", 1, "", ""),
        slow("gfx1100", 2, "", ""),
    ],
)
def test_rdna4_cards_get_rccls_simple_protocol_unless_the_user_chose(start, arch, ranks, given, protocol):
    host = start(arch, None, "--tp-size", str(ranks), probes=["rccl_protocol"], NCCL_PROTO=given, **CARD)
    assert host.get("rccl_protocol") == protocol, host


@pytest.mark.full
def test_gpus_that_are_missing_or_of_two_kinds_are_refused(start):
    variables = hosts.beside(1, "gfx1036") | CARD
    assert "GPU 0 is gfx1100, GPU 1 is gfx1036" in start("gfx1100", None, "--tp-size", "2", **variables)["error"]
    assert "--base-gpu-id 2 names no GPU" in start("gfx1100", None, "--base-gpu-id", "2", **variables)["error"]


@pytest.mark.full
@pytest.mark.parametrize(
    "flags, variables",
    [(["--base-gpu-id", "1"], {}), ([], {"HIP_VISIBLE_DEVICES": "1"})],
    ids=["by flag", "by variable"],
)
def test_an_instinct_behind_an_integrated_gpu_gets_aiter(start, flags, variables):
    variables = variables | hosts.beside(0, "gfx1036")
    host = start("gfx942", "strict", *flags, probes=["identity", "all_reduce"], **variables)
    assert (host["attention"], host["use_aiter"], host["all_reduce"]) == ("aiter", True, "aiter")
    assert (host["identity"]["target"], host["identity"]["fp8"]) == ("gfx942", "torch.float8_e4m3fnuz")


@pytest.mark.full
def test_the_engine_names_its_gpu_after_sglang_is_imported(start):
    variables = hosts.beside(0, "gfx1036") | {"SGLANG_AMD_LAYERS": "1"}
    host = start("gfx942", "strict", "--base-gpu-id", "1", plugin=(), argv=[], probes=["handed_down"], **variables)
    assert host["attention"] == "aiter"
    assert host["handed_down"] == {"SGLANG_USE_AITER": "1", "SGLANG_AMD_LAYERS_GPU": "1"}


@pytest.mark.full
def test_a_dry_run_follows_the_gpu_that_is_named_and_points_to_it():
    env = simulated_gpu("gfx1100", **hosts.beside(0, "gfx1036"), **CARD)
    assert "use it with --base-gpu-id 1" in cli("serve", QWEN3_8B, "--dry-run", env=env).stdout
    result = cli("serve", QWEN3_8B, "--dry-run", "--base-gpu-id", "1", env=env)
    assert "on gfx1100 (RDNA3)" in result.stdout and "fits in 24 GiB" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    "fault, status", [slow("", "passed"), ("fp8:wrong", "failed"), slow("fp8_norm:wrong", "failed")]
)
def test_doctor_checks_sglangs_block_fp8_call_to_aiter(start, fault, status):
    found = start("gfx950", "strict", probes=["block_fp8"], AITER_DOUBLE_FAULT=fault)["block_fp8"]
    assert (found["status"], found["ours"]) == (status, bool(fault)), found
    assert found["detail"].startswith("wrong numbers") == bool(fault)
