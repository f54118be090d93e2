"""On the CPU, with our kernels under Triton's interpreter."""

import pytest

from sglang_amd_layers.accuracy.validation.parity import DRIFT_BOUNDS
from tests.servers import ON_THE_CPU
from tests.support import doubled
from tests.within import FAMILIES, assert_serves_within, checkpoint

pytestmark = [ON_THE_CPU, pytest.mark.full]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_servers_calls_are_those_explained_and_checked(tmp_path, family, ranks):
    env = doubled(INTERPRET_HYBRIDS="1") | ({"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if ranks > 1 else {})
    model, reference = checkpoint(tmp_path, family)
    reports, errors = assert_serves_within(
        tmp_path, model, reference, ["--tp-size", str(ranks)], env, [[5], [20, 3, 9]]
    )
    assert len(reports) == ranks and all(error.within(DRIFT_BOUNDS["float16"]) for error in errors)
