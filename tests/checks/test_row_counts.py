"""`doctor` checks a few batch sizes, and a server may run any."""

from dataclasses import replace

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.checks.cases import site_cases
from sglang_amd_layers.hardware.targets import COMPILED_TARGETS, H100
from sglang_amd_layers.routing.examples import PREFILL_TOKENS
from tests.kernels.amd_compiler import our_routes, sites_on

ROWS = (*range(1, 11), *(size + more for size in (12, 16, 24, 32, 48, 64, 96, 128, 256, 512) for more in (0, 1)))


def configs_reached(cases, machine):
    """launch config -> a row count that takes it"""
    reached = {}
    for case in cases:
        op, call = case.op, case.call()
        for route in {"triton", "triton_dot2"}.intersection(our_routes(case, machine)):
            reached.setdefault((op.name, op.choose(call, machine, route).config), case.rows)
    return reached


@pytest.mark.full
def test_the_checked_sizes_reach_every_launch_config(forked_describer):
    machines = [*map(Machine.for_arch, COMPILED_TARGETS), replace(Machine.for_arch("gfx1100"), hardware=H100)]
    missed = []
    for model, sites in sites_on("gfx1100").items():
        for site in sites:
            checked, served = site_cases(site), site_cases(site, (*ROWS, PREFILL_TOKENS))
            for machine in machines:
                known = configs_reached(checked, machine)
                rows = [rows for config, rows in configs_reached(served, machine).items() if config not in known]
                missed += [(machine.hardware.name, model, site.op, site.layer, rows)] * bool(rows)
    assert not missed, "\n".join(map(str, missed))
