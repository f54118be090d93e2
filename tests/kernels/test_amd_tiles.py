"""Every AMD launch config, run for its numbers on the GPU at hand."""

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.checks.compare import expected_of, mismatch, outputs_of
from sglang_amd_layers.targets import COMPILED_TARGETS
from tests.kernels.amd_compiler import distinct_calls, sites_on


@pytest.mark.gpu
@pytest.mark.parametrize("arch", COMPILED_TARGETS)
def test_configs_give_the_right_numbers(arch, monkeypatch, forked_describer):
    described, sites, checked = Machine.for_arch(arch), sites_on(arch), 0
    monkeypatch.setattr("sglang_amd_layers.machine._detect", lambda device: described)
    for label, case, route in distinct_calls(described, sites):
        arguments = case.arguments("cuda")
        expected = expected_of(case.function, arguments)
        result = case.function(**arguments, route=route)
        assert mismatch(case.function, outputs_of(case.function, result, arguments), expected) is None, label
        checked += 1
    assert checked > 20
