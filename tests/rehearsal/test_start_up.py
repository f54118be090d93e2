"""The real SGLang imports its scheduler and resolves its arguments on each simulated AMD target."""

import pytest

from sglang_amd_layers.server.launch import launch_command
from sglang_amd_layers.settings import HOOKS
from tests import configs
from tests.rehearsal.hosts import QWEN3_8B
from tests.support import DEVICE, slow

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="forks, which a process that has seen a GPU cannot")
CDNA = ["gfx90a", "gfx942", "gfx950"]
TARGETS = [*CDNA, "gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx1250"]
HOSTS = [*((arch, aiter) for arch in TARGETS for aiter in (None, "broken")), *((arch, "strict") for arch in CDNA)]
IN_CI = {("gfx942", "strict"), ("gfx1100", None)}


@pytest.mark.parametrize("arch, aiter", [host if host in IN_CI else slow(*host) for host in HOSTS])
def test_d4_d5_defaults(start, arch, aiter):
    uses_aiter = aiter == "strict" and arch != "gfx90a"
    result = start(arch, aiter)
    result = {key: value for key, value in result.items() if key not in ("max_bs", "memory")}
    assert result == {
        "attention": "aiter" if uses_aiter else "triton",
        "use_aiter": uses_aiter,
        "decode_graphs": True,
        "logprob_rows": 2048,
        "norm": "sglang_amd_layers.layers.norm",
        "stand_ins": ["sgl_kernel"] if aiter == "strict" else ["aiter", "sgl_kernel"],
    }


@pytest.mark.parametrize("arch", [slow("gfx942"), "gfx1100"])
def test_stock_fails_without_the_plugin(start, arch):
    assert start(arch, plugin=())["error"].startswith("ModuleNotFoundError: No module named")


def test_the_variable_does_what_the_flag_does_and_pypis_aiter_is_not_mistaken(start):
    result = start("gfx942", "unrelated", plugin=(), SGLANG_AMD_LAYERS="1")
    assert (result["attention"], result["stand_ins"]) == ("triton", ["aiter", "sgl_kernel"])


@pytest.mark.full
def test_with_every_hook_off_it_still_starts_and_an_explicit_flag_wins(start):
    result = start("gfx1100", None, "--attention-backend", "torch_native", SGLANG_AMD_LAYERS_STOCK="all")
    assert (result["attention"], result["norm"]) == ("torch_native", "sglang.srt.layers.layernorm")


def test_the_published_mi325x_command(start):
    published = "--port 9000 --dtype bfloat16 --disable-radix-cache --cuda-graph-max-bs 2048"
    published += " --max-mamba-cache-size 15000 --mem-fraction-static 0.88"
    result = start("gfx942", "strict", *launch_command(QWEN3_8B, published.split())[6:])
    assert (result["attention"], result["max_bs"]) == ("aiter", 2048)


@pytest.mark.parametrize(
    "flags, variables, message",
    [
        (["--attention-backend", "aiter"], {}, "do not exist for gfx1100"),
        (["--enable-hierarchical-cache"], {}, "--enable-hierarchical-cache needs sgl_kernel"),
        ([], {"SGLANG_USE_AITER": "1"}, "SGLANG_USE_AITER is on, but"),
        ([], {"SGLANG_AMD_LAYERS_STOCK": "nrom"}, "Did you mean norm?"),
        ([], {"REHEARSE_NO_DEVICE": "1"}, "sees no GPU"),
    ],
)
def test_what_cannot_run_stops_start_up_with_the_reason(start, flags, variables, message):
    error = start("gfx1100", None, *flags, **variables)["error"]
    assert error.startswith("SystemExit: --amd-layers: ") and message in error


@pytest.mark.parametrize(
    "model, form, changes, message",
    [
        slow("Qwen3-8B", "gptq 3-bit", {}, "3 bits"),
        slow("Llama-70B", None, {}, "What would fit: tensor parallelism over 2"),
    ],
)
def test_the_launcher_refuses_a_model_that_has_only_a_config(start, tmp_path, model, form, changes, message):
    error = start("gfx1100", None, "--model-path", configs.write(tmp_path, model, form, **changes))["error"]
    assert error.startswith("SystemExit: --amd-layers: ") and message in error


@pytest.mark.full
def test_the_launcher_refuses_a_card_that_triton_cannot_build_for(start):
    assert "cannot build kernels for gfx900" in start("gfx900")["error"]


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--attention-backend", "aiter")], ids=["by default", "as asked"])
def test_aiters_backend_does_not_serve_until_it_has_passed(start, tmp_path, flags):
    """There is no GPU behind this rehearsal, so no check can pass."""
    variables = {"SGLANG_AMD_LAYERS_SKIP_CHECK": "0", "SGLANG_AMD_LAYERS_CACHE": str(tmp_path)}
    hooks_off = ",".join({*HOOKS} - {"attention"})
    result = start("gfx942", "strict", *flags, SGLANG_AMD_LAYERS_STOCK=hooks_off, **variables)
    if flags:
        assert "aiter attention backend cannot run here: disabled by a check" in result["error"]
    else:
        assert result["attention"] == "triton"


@pytest.mark.full
def test_the_launcher_makes_room_for_18_gib_on_a_24_gib_card(start, tmp_path):
    flags = "--model-path", configs.write(tmp_path, "Qwen3, 18 GiB")
    chosen = start("gfx1100", None, *flags, REHEARSE_MEMORY_GIB="24")
    fraction, chunk, requests = chosen["memory"]
    assert 21 < 24 * fraction < 22 and (chunk, requests, chosen["max_bs"]) == (2048, 32, 32)
    assert chosen["logprob_rows"] == 256
    own = "--mem-fraction-static", "0.9", "--cuda-graph-max-bs-decode", "4"
    chosen = start("gfx1100", None, *flags, *own, REHEARSE_MEMORY_GIB="24")
    assert (chosen["memory"][:2], chosen["max_bs"]) == ([0.9, 2048], 4)


@pytest.mark.full
def test_the_launcher_gives_a_16_gib_card_a_graph_for_every_batch(start, tmp_path):
    flags = "--model-path", configs.write(tmp_path, "Qwen3-8B", "awq")
    chosen = start("gfx1100", None, *flags, REHEARSE_MEMORY_GIB="16", SGLANG_LOGPROB_CHUNK_SIZE="128")
    assert (chosen["memory"][2], chosen["max_bs"], chosen["logprob_rows"]) == (64, 64, 128)
