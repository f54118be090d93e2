import json

import pytest

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.settings import settings
from tests import checkpoints
from tests.released.stored import assert_keeps_the_format
from tests.servers import serve, simulated_gpu, token_prompts
from tests.within import answer, routes_said


@pytest.mark.gpu
@pytest.mark.full
def test_tune_times_the_sites_of_a_model_with_windows(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "gemma3")
    report = answer("tune", model, env=simulated_gpu("gfx1100"))
    assert_keeps_the_format("tune", report)
    assert {row["op"] for row in report["timings"]} == {"rms_norm", "linear", "decode_attention", "extend_attention"}
    assert all(row["default"] in row["microseconds"] for row in report["timings"])
    # A contender is timed only once it has passed, so this also holds SGLang's kernels to the checks.
    assert all("stock" in row["microseconds"] for row in report["timings"] if row["op"] == "decode_attention")


@pytest.mark.gpu
@pytest.mark.full
def test_tune_times_both_routes_of_integer_weights(tmp_path):
    model, _ = checkpoints.seeded_awq(tmp_path)
    timings = [
        row for row in answer("tune", model, env=simulated_gpu("gfx1100"))["timings"] if row["op"] == "int_linear"
    ]
    assert {row["default"] for row in timings} == {"triton", "triton_dequantized"}
    assert all({row["default"], "triton_dequantized"} <= row["microseconds"].keys() for row in timings)


@pytest.mark.gpu
@pytest.mark.full
def test_the_first_start_times_the_linear_layers_and_serves_the_winners(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", hidden_size=4096, intermediate_size=4096, num_hidden_layers=1)
    env = simulated_gpu("gfx1100", SGLANG_AMD_LAYERS_STRICT="1")
    with serve(model, log=tmp_path / "server.log", env=env) as server:
        assert server.error(load_reference(model).cuda(), token_prompts(3, 40)).within(DRIFT_BOUNDS["float16"])
        ran = server.routes()["linear"]
    (stored,) = (json.loads(path.read_text()) for path in settings().cache.glob("plans/*.json"))
    assert {"8192 x 4096, up to 4 rows", "8192 x 4096, up to 16 rows"} < set(stored["timed"]["linear"])
    assert ran == {route for op, route in routes_said(answer("explain", model, env=env)) if op == "linear"}
    print(ran, stored["findings"]["fastest"])
