import pytest

from tests import checkpoints
from tests.released.stored import assert_keeps_the_format
from tests.servers import rehearsal
from tests.within import answer


@pytest.mark.gpu
@pytest.mark.full
def test_tune_times_the_sites_of_a_model_with_windows(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "gemma3")
    report = answer("tune", model, env=rehearsal("gfx1100"))
    assert_keeps_the_format("tune", report)
    # Gemma's norms are SGLang's, so there is none to time.
    assert {row["op"] for row in report["timings"]} == {"linear", "decode_attention", "extend_attention"}
    assert all(row["default"] in row["microseconds"] for row in report["timings"])
    # A contender is timed only once it has passed, so this also holds SGLang's kernels to the checks.
    assert all("stock" in row["microseconds"] for row in report["timings"] if row["op"] == "decode_attention")
