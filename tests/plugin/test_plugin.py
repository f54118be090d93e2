"""Registration in the real SGLang, each case in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests import checkpoints
from tests.servers import NO_INTERPRETER, ON_THE_CPU
from tests.support import doubled

pytestmark = ON_THE_CPU
ON = {"SGLANG_AMD_LAYERS": "1"}


def python(program, **variables):
    return subprocess.run(
        [sys.executable, "-c", program], env=os.environ | NO_INTERPRETER | variables, capture_output=True, text=True
    )


def test_installed_but_not_asked_for_it_changes_nothing():
    result = python("""
import sys
from sglang.srt.platforms import current_platform
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
assert not current_platform.is_out_of_tree()
assert all(".ServerArgs." in target for target in HookRegistry._hooks)
assert "sglang_amd_layers.hardware.machine" not in sys.modules
from sglang.srt.server_args import prepare_server_args
prepare_server_args(["--model-path", "dummy", "--amd-lay"])
""")
    assert "cannot be abbreviated" in result.stderr.splitlines()[-1]


def test_an_unsupported_sglang_stops_start_up(tmp_path):
    (tmp_path / "sglang-0.5.16.dist-info").mkdir()
    (tmp_path / "sglang-0.5.16.dist-info" / "METADATA").write_text("Name: sglang\nVersion: 0.5.16\n")
    result = python("from sglang.srt.plugins import load_plugins; load_plugins()", PYTHONPATH=str(tmp_path), **ON)
    assert result.returncode == 1 and "SGLang 0.5.16 is untested" in result.stderr


def test_a_hook_that_does_not_take_stops_start_up():
    result = python("""
import sglang.srt.managers.scheduler
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
HookRegistry.register("sglang.srt.layers.layernorm.RMSNorm", type("Rival", (RMSNorm,), {}), HookType.REPLACE)
HookRegistry.apply_hooks()
from sglang.srt.plugins import load_plugins
load_plugins()
""", **ON)  # fmt: skip
    assert result.returncode == 1 and "layernorm.RMSNorm did not take" in result.stderr


def test_a_process_with_the_platform_but_no_hooks_stops_at_its_first_layer():
    result = python("""
import torch
from sglang.srt.layers.layernorm import RMSNorm
print(torch.nn.Linear(2, 2))
RMSNorm(8)
""", **doubled(REHEARSE_ARCH="gfx1100", **ON))  # fmt: skip
    assert result.returncode == 1 and result.stdout.startswith("Linear")
    assert "builds SGLang's RMSNorm without the plugin's hooks" in result.stderr.splitlines()[-1]


def test_stand_ins_work_or_name_the_feature_and_the_library():
    result = python("""
import pytest, torch
from sglang.srt.platforms import current_platform
import sgl_kernel
x = torch.randn(2, 8)
torch.testing.assert_close(sgl_kernel.silu_and_mul(x), torch.nn.functional.silu(x[:, :4]) * x[:, 4:])
from sgl_kernel.kvcacheio import transfer_kv_direct
with pytest.raises(RuntimeError, match="hierarchical KV cache.*needs sgl_kernel.*To get it"):
    transfer_kv_direct()
with pytest.raises(ImportError, match="aiter.fused_moe.*needs aiter.*raised RuntimeError"):
    import aiter.fused_moe
with pytest.raises(ImportError, match="used by sglang.some_model"):
    exec("from sgl_kernel import moe_sum", {"__name__": "sglang.some_model"})
from sglang_amd_layers import Machine
assert Machine.detect("cuda:0").lacks("aiter")
""", **doubled("broken", REHEARSE_ARCH="gfx942", **ON))  # fmt: skip
    assert result.returncode == 0, result.stderr


@pytest.mark.full
def test_the_engine_takes_the_variable(tmp_path):
    (tmp_path / "program.py").write_text(f"""
import sglang
if __name__ == "__main__":
    engine = sglang.Engine(model_path={checkpoints.seeded(tmp_path / "model")!r})
    assert len(engine.generate("Hello", {{"max_new_tokens": 3, "ignore_eos": True}})["output_ids"]) == 3
    (rank,) = engine.get_server_info()["internal_states"][0]["amd_layers"]["ranks"]
    print(*(route["op"] for route in rank["routes"]))
    engine.shutdown()
""")
    result = subprocess.run(
        [sys.executable, tmp_path / "program.py"], env=os.environ | NO_INTERPRETER | ON, capture_output=True, text=True
    )
    assert {"rms_norm", "linear", "decode_attention"} <= set(result.stdout.split()), result.stderr
