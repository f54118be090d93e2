"""The instrument that estimates our loops' cost on AMD, and the floors that it holds them to."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import triton

from benchmark.amd_cost import __main__ as command
from benchmark.amd_cost.assembly import Counts, count, one_turn, parse
from benchmark.amd_cost.cards import CARDS
from benchmark.amd_cost.survey import FLOORS, HEADROOM, UNRATED, Rating
from tests.support import ROOT, launched_kernels


def compiled(*words):
    env = os.environ | {"TRITON_INTERPRET": "0"}
    return subprocess.run([sys.executable, "-m", *map(str, words)], cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.skipif(not triton.__version__.startswith("3.8."), reason="the floors and published figures are for 3.8")
@pytest.mark.full
def test_every_loop_is_at_its_floor_and_as_published(tmp_path):
    result = compiled("benchmark.amd_cost", "--json", tmp_path / "cost.json")
    assert result.returncode == 0, result.stderr
    assert result.stdout == (ROOT / "benchmark" / "results" / "amd-cost.md").read_text()
    rated = [
        {loop["kernel"] for loop in card["loops"]}
        for card in json.loads((tmp_path / "cost.json").read_text())["estimates"]
    ]
    assert len(rated) == len(CARDS) and set.union(*rated) == launched_kernels() - {UNRATED}


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])
def test_the_counts_of_kernels_that_can_be_worked_out_by_hand(arch):
    result = compiled("tests.kernels.known_loops", arch)
    assert result.returncode == 0, result.stderr
    rolled, unrolled, nested, products = json.loads(result.stdout).values()
    assert (rolled["loops"], unrolled["loops"], nested["loops"], rolled["programs"]) == (1, 0, 2, 6)
    assert rolled["transcendentals"] == unrolled["transcendentals"] == 4 and nested["transcendentals"] == 3 * 4 + 4
    assert (rolled["loaded_bytes"], rolled["stored_bytes"], rolled["lds"], rolled["barriers"]) == (16, 0, 0, 0)
    # Four exponentials and four additions, which may go in pairs, and an address.
    assert 6 <= rolled["vector"] <= 10 and rolled["full_waits"] == 1 and rolled["matrix"] == 0
    # Two waves share the product. Each writes half of both tiles to LDS, and reads half of one and all of the other.
    assert (products["multiply_adds"], products["matrix"]) == (32 * 32 * 64 / 2, 8)
    copies, lanes = 2 if arch == "gfx1100" else 1, 64 if arch == "gfx942" else 32
    assert products["lds_bytes"] * lanes == 4096 + copies * (2048 + 4096)
    # The tiles take turns in one buffer, with a barrier before each write and each read.
    assert products["barriers"] == 4


@pytest.mark.parametrize(
    "instruction, counts",
    [
        ("ds_read2st64_b64 v[0:3], v4 offset1:1", Counts(lds=1, lds_bytes=16)),
        ("ds_store_2addr_b32 v0, v1, v2", Counts(lds=1, lds_bytes=8)),
        ("ds_load_u16_d16_hi v0, v1", Counts(lds=1, lds_bytes=2)),
        ("buffer_load_dwordx4 v[0:3], v4, s[0:3], 0 offen", Counts(loaded_bytes=16, tile_bytes=16)),
        ("global_load_ushort v0, v[1:2], off", Counts(loaded_bytes=2)),
        ("global_store_d16_hi_b16 v[0:1], v2, off", Counts(stored_bytes=2)),
        ("v_mfma_f32_32x32x8_bf16 v[0:15], v[16:17], v[18:19], 0", Counts(matrix=1, multiply_adds=8192)),
        ("v_mad_co_i64_i32 v[0:1], null, v2, s0, 0", Counts(vector=1, integer_multiplies=1)),
        ("v_mul_u32_u24_e32 v0, v1, v2", Counts(vector=1)),
        ("v_dual_mul_f32 v0, v0, v2 :: v_dual_mul_f32 v1, v1, v2", Counts(vector=1)),
        ("s_barrier_signal -1", Counts()),
        ("s_waitcnt vmcnt(3) lgkmcnt(0)", Counts()),
        ("s_wait_loadcnt_dscnt 0x100", Counts()),
    ],
)
def test_an_instruction(instruction, counts):
    assert count(instruction) == counts


def test_a_block_counts_for_its_loop_wherever_it_lies_and_odd_loads_are_refused():
    kernel = parse(
        ".LBB0_1: ; in Loop: Header=BB0_2 Depth=1\n\tv_exp_f32 v0, v0\n"
        ".LBB0_2: ; =>This Inner Loop Header: Depth=1\n\tglobal_load_b128 v[0:3], v[4:5], off\n"
        "; %bb.3:\n\tv_mov_b32 v0, 0\n"
    )
    assert kernel.counts == Counts(vector=1) and one_turn(kernel.inner[0], 16).transcendentals == 1
    with pytest.raises(ValueError, match="no whole number"):
        one_turn(kernel.inner[0], 10)


def test_the_arithmetic_of_an_estimate():
    # Two waves on a CU's two SIMDs: 887 + 8 x 32 cycles, and 288 for LDS. Memory brings 4,096 bytes in 1,024.
    radeon = Counts(vector=887, multiply_adds=8 * 16**3, lds_bytes=576)
    assert CARDS["gfx1100"].headroom(radeon, 2, 4096) == pytest.approx((1024 / 1431, 1024 / 1143))
    # Four waves on four SIMDs: (100 + 3 x 10) x 4 cycles, 32 x 16 of which half are needed, and 200 for LDS.
    instinct = Counts(vector=100, transcendentals=10, multiply_adds=32 * 16**3, lds_bytes=100)
    assert CARDS["gfx942"].share_of_peak(instinct, 4, 64 * 16**3) == pytest.approx((256 / 1232, 256 / 520))
    # The makers' peaks for dense 16-bit products, in TFLOPS.
    peaks = [
        2 * 16**3 / c.matrix_cycles * c.simds * c.target.compute_units * c.gigahertz / 1000 for c in CARDS.values()
    ]
    assert peaks == pytest.approx([123, 59.4, 195, 1307], rel=0.005)


@pytest.mark.parametrize(
    "change, said",
    [
        ({}, None),
        ({"low": 1.99}, "headroom of 1.990, under its floor of 2.0"),
        ({"programs_per_cu": 256 / 304}, "0.84 programs for each CU"),
        ({"spills": 6}, "spills 6 registers"),
        ({"loop": "renamed"}, "no kernel has the loop '16-bit GEMM, one row'"),
    ],
)
def test_the_exit_code(monkeypatch, capsys, tmp_path, change, said):
    first, *rest = (Rating(loop, "o_proj", "_kernel", Counts(), 1, 90, 0, 0, 1, 2, HEADROOM, 2, 3) for loop in FLOORS)
    monkeypatch.setattr(command, "survey", lambda card: [replace(first, **change), *rest])
    monkeypatch.setattr(sys, "argv", ["amd_cost", "--targets", "gfx942", "--json", str(tmp_path / "cost.json")])
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert command.main() == bool(said)
    shortfalls = json.loads((tmp_path / "cost.json").read_text())["shortfalls"]
    assert capsys.readouterr().err.splitlines() == shortfalls and [said in line for line in shortfalls] == [
        True
    ] * bool(said)
