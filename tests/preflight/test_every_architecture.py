"""The verdict on each architecture that SGLang registers. No gap in our stand-ins may pass for a fault of SGLang's."""

import json
import re
import subprocess
import sys

import pytest

from sglang_amd_layers.agreement.miniature import miniature
from sglang_amd_layers.preflight.comparison import environment
from tests import configs
from tests.agreement import sweep, table
from tests.agreement.cases import base
from tests.preflight.test_verdict import explain, routes
from tests.servers import ON_THE_CPU, in_process

pytestmark = [ON_THE_CPU, pytest.mark.usefixtures("forked_describer")]

# Each architecture, with the default of the config class that it asks for, if SGLang has that.
_REGISTERED = """
import inspect, json
from sglang_amd_layers.plugin.dry_run import comparer
from sglang_amd_layers.utils.processes import private_stdout
replies = private_stdout()
comparer.load_sglang()
from sglang.srt.models.registry import ModelRegistry

def default(model):
    try:
        return json.loads(inspect.get_annotations(model.__init__, eval_str=True)["config"]().to_json_string())
    except Exception:
        return {}

print(json.dumps({name: default(model) for name, model in ModelRegistry.models.items()}), file=replies)
"""
# For those whose config class comes with the checkpoint: the keys that most of them read.
_USUAL = configs.MODELS["DeepSeek-V3-like"] | {
    "model_type": "llama", "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "num_shared_experts": 1, "shared_expert_intermediate_size": 1408, "norm_topk_prob": True, "decoder_sparse_step": 1,
    "layer_norm_epsilon": 1e-5, "layer_norm_eps": 1e-5, "num_nextn_predict_layers": 1, "use_bias": False,
    "use_qkv_bias": False, "bias": False, "use_qk_norm": False, "num_hidden_layers": 2,
}  # fmt: skip
_OUR_STAND_INS = re.compile(r"'_\w*Group'|'SimpleNamespace'|'types\.|_StandIn|AbsentGpu")


@pytest.mark.full
def test_every_registered_architecture_is_built_or_fails_in_sglangs_own_code(tmp_path):
    listing = subprocess.run([sys.executable, "-c", _REGISTERED], env=environment(), capture_output=True, check=True)
    registered, swept, answers = json.loads(listing.stdout), sweep.stored(), {}
    agreeing = {name for name, devices in swept.items() if table.status_of(devices) in (table.VERIFIED, table.REPAIRED)}
    for name, default in registered.items():
        config = miniature(base(name)) if name in agreeing else default if default.get("model_type") else _USUAL
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [name], "dtype": "bfloat16"}))
        result = in_process("explain", "--model", folder, "--arch", "gfx1100", "--json")
        answers[name] = json.loads(result.stdout)["verdict"] if result.exit_code == 0 else {"why": [result.output]}
    unbuilt = {name: " ".join(one["why"]) for name, one in answers.items() if not one.get("starts")}
    print(f"{len(answers) - len(unbuilt)} of {len(answers)} start", *unbuilt.items(), sep="\n")
    assert len(answers) > 300
    assert {name: why for name, why in unbuilt.items() if _OUR_STAND_INS.search(why)} == {}
    assert {name: why for name, why in unbuilt.items() if "Traceback" in why or "SGLang stopped" in why} == {}
    # A few put tensors on the GPU by name, and the verdict then says that it cannot tell.
    assert {name: why for name, why in unbuilt.items() if name in agreeing and "cannot be described" not in why} == {}


@pytest.mark.parametrize("form", [None, "compressed fp8"])
def test_experts_with_no_gate_are_ours_beside_aiter(tmp_path, form):
    answer = explain(configs.write(tmp_path, "Nemotron-3-Nano", form, moe_intermediate_size=2048), "gfx942")
    assert routes(answer)["MoE experts"] == "triton"


@pytest.mark.parametrize(
    "model, form, gib",
    [
        ("Nemotron-3-Nano", None, 58.8),
        ("Nemotron-3-Nano", "awq", 17),
        ("Nemotron-3-Nano", "compressed int4", 17.6),
        ("Devstral-Small-2", None, 44.7),
        ("Devstral-Small-2", "compressed int4", 14.5),
    ],
)
def test_the_weights_are_those_of_the_published_parameter_count(tmp_path, model, form, gib):
    """31.6 and 24.0 billion. In 4 bits, with groups of 64 or 32, the embeddings and the heads stay in 16."""
    groups = {"quantization_config": configs.FORMATS["awq"] | {"group_size": 64}} if form == "awq" else {}
    verdict = explain(configs.write(tmp_path, model, form, **groups), "gfx1100")["verdict"]
    assert verdict["starts"] and verdict["weights_gib"] == pytest.approx(gib, rel=0.04), verdict
