"""A peer with wrong numbers is left out of the tables, which would otherwise be noticed only after a run on a GPU."""

from dataclasses import replace

import pytest
import torch

from benchmark.kernels.grids import GRIDS
from sglang_amd_layers.checks.compare import expected_of, mismatch, outputs_of
from sglang_amd_layers.routing.examples import Tensors
from tests.support import DEVICE


@pytest.mark.parametrize(
    "grid, shape, peer, smaller",
    [
        ("norm", "strided q, 16 tokens", "copy then norm", {}),
        ("gemm_fp8", "o_proj, M = 4", "16-bit torch", {"n": 256}),
        ("extend", "1 x 4096", "torch", {"new": [40]}),
    ],
)
def test_a_peer_does_the_work_that_it_is_timed_on(grid, shape, peer, smaller):
    row = next(row for row in GRIDS[grid]() if row.case.layer == shape)
    op, build = row.case.op, row.case.build
    case = replace(row.case, build=lambda make: build(make, **smaller), tensors=Tensors(torch.float16, torch.float16))
    arguments = case.arguments(DEVICE)
    expected = expected_of(op, arguments)
    assert mismatch(op, outputs_of(op, row.others[peer](arguments)(), arguments), expected) is None
