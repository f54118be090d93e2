"""Every fault that `run.py` plants is caught, or is explained here."""

import json
import subprocess
import sys

import pytest

from tests.servers import ON_THE_CPU
from tests.support import ROOT, slow

pytestmark = ON_THE_CPU

GENERAL = "the general form is only slower where the special one applies"
SAME_VALUES = "both ways give the same values, with other instructions"
NO_BFLOAT16 = "the interpreter has no bfloat16; on a GPU the examples take this way"
AMD_ASSEMBLY = "the interpreter runs no assembly; on RDNA the examples take this way"
GPU_INSTRUCTIONS = "the interpreter has no byte permute; on a GPU the examples take this way"
IN_FLOAT32 = "only a float32 model takes it; `test_gguf_types.py` holds that to the `gguf` package"
NOT_USED = "it loads or computes a value that is then not used"
TIMES_ZERO = "it reads past a row, for codes that are multiplied by zero"
SPARE_ROWS = "spare rows are zeros or repeat a real one, and are not stored"
NOT_STORED = "it reads past the weight, for columns that are not stored"
ONE_ROUNDING = "one rounding more or less is within the limits; the tests of the layers compare these bit for bit"
FOR_ROUTING = "only a layer passes it, to choose a route or a tile; the tests of served experts cover both"
ANOTHER_DRAW = "any random numbers give the right distribution; `test_draw.py` holds a token to its seed and position"
ONE_DRAW = "it changes the odds of a single draw, which may come out right; the other rows' limits are checked"
ALLOWS_STOCK = "only a layer passes it, to allow SGLang's route"
NOT_SPLIT = "these cases' drafts have too short a window to be split; a model's own, and `test_drafts.py`'s, are split"
SAMPLER_SURVIVORS = {
    **{f"{op}: in_server never passed": ALLOWS_STOCK for op in ("draw_tokens", "penalize")},
    **{
        f"draw_tokens: {name} {entry} entry off by one": ANOTHER_DRAW
        for name in ("seeds", "positions")
        for entry in ("first", "last")
    },
    "draw_tokens: top_ks last entry off by one": ONE_DRAW,
    "draw_tokens: top_ps last column lost": ONE_DRAW,
    "draw_tokens: min_ps last column lost": ONE_DRAW,
}
DRAFT_SURVIVORS = {
    **{f"extend_attention: draft_tokens one {way}": "it only chooses a tile" for way in ("less", "more")},
    "extend_attention: tree_mask last column lost": "it hides one key of a thousand from one token; see test_drafts.py",
}
SURVIVORS = {
    "arguments": {
        **{
            f"{fault} ({checker})": why
            for fault, why in (SAMPLER_SURVIVORS | DRAFT_SURVIVORS).items()
            for checker in ("before serving", "doctor")
        },
        **{
            f"rms_norm: {option} flipped ({checker})": ONE_ROUNDING
            for option in ("rounds_sum", "rounds_before_gain")
            for checker in ("before serving", "doctor")
        },
        **{
            f"experts: {option} never passed ({checker})": FOR_ROUTING
            for option in ("batch_invariant", "has_stock")
            for checker in ("before serving", "doctor")
        },
    },
    "branches": {
        "load_rows: tl.constexpr(LENGTH) % (at.numel * PACKED) == 0 taken for False": GENERAL,
        "attend: IN_KEYS taken for False": "it reads the values from memory, where they are a part of the keys too",
        "_extend: HEAD.parts > 1 or partials is not None or tree is not None taken for True": GENERAL,
        "_extend: HEAD.parts > 1 or partials is not None or tree is not None taken for False": SAME_VALUES,
        "_extend: partials is not None taken for True": GENERAL,
        "_extend: partials is None taken for True": NOT_SPLIT,
        "_extend: partials is not None taken for False": NOT_SPLIT,
        **{f"_extend: partials is not None (2) never {way}": NOT_SPLIT for way in (True, False)},
        "plan_splits: WINDOW never False": NOT_SPLIT,
        "plan_splits: WINDOW taken for False": "it only changes the number of splits",
        "_penalize: drafts is not None taken for True": GENERAL,
        **{
            f"_rms_norm: FORM.{option} taken for {way}": ONE_ROUNDING
            for option in ("rounds_sum", "rounds_before_gain")
            for way in (True, False)
        },
        "_extend: WINDOW taken for False": "it only skips keys that the mask hides too",
        "_extend: SCALAR_MASK taken for False": SAME_VALUES,
        "_extend: SCALAR_MASK taken for True": SAME_VALUES,
        "_widen_odd_bytes: dtype == tl.float16 and (not FP8.fp8_fused) taken for False": SAME_VALUES,
        "_widen_odd_bytes: dtype == tl.float16 and (not FP8.fp8_fused) taken for True": SAME_VALUES,
        "weight_rows: N % BLOCK_N taken for False": NOT_STORED,
        "weight_rows: N % BLOCK_N taken for True": GENERAL,
        "_gemm: SPLIT_K > 1 taken for True": GENERAL,
        "_gemm: x_stride is None taken for True": "these cases have dense inputs; `doctor` also has sliced rows",
        **{
            f"{kernel}: MASK_ROWS taken for {way}": SPARE_ROWS
            for kernel in ("_gemm", "_experts_gemm")
            for way in (True, False)
        },
        "load_inputs: is_real is None taken for True": SPARE_ROWS,
        "load_inputs: is_real is None (2) taken for True": SPARE_ROWS,
        "matmul: SPLIT_K == 1 taken for False": GENERAL,
        "matmul: W.k == SPLIT_K * STRETCH taken for False": GENERAL,
        "dot_pairs: W.k % BLOCK_K taken for True": GENERAL,
        "plane_pairs: W.k % BLOCK_K == 0 taken for False": GENERAL,
        "dot2: tl.target_info.is_hip() and (not _INTERPRETED) never True": AMD_ASSEMBLY,
        **{f"dot2: dtype == tl.float16 never {way}": AMD_ASSEMBLY for way in (True, False)},
        "_gemv: BLOCK_M > 1 or W.k % BLOCK_K == 0 taken for True": GENERAL,
        "_gemv: W.scale_rows % BLOCK_N == 0 and (not GATING.has_gate) taken for False": GENERAL,
        "_gemv: W.k % BLOCK_K == 0 taken for False": GENERAL,
        "_dequantize: W.n % BLOCK_N == 0 taken for False": GENERAL,
        "_dequantize: W.n % BLOCK_N == 0 taken for True": NOT_STORED,
        **{f"_experts_gemv: SLOTS == 1 {which} taken for False": GENERAL for which in ("(2)", "(3)")},
        "_experts_gemv: SLOTS == 1 taken for True": "it loads an id that is then not used",
        "_experts_gemv: SLOTS * K % BLOCK_K == 0 taken for False": GENERAL,
        "_choose_experts: KEPT_GROUPS < GROUPS taken for True": GENERAL,
        "table_at: W.k % BLOCK_K == 0 taken for False": GENERAL,
        "load_words: W.k % BLOCK_K == 0 taken for False": GENERAL,
        "load_words: W.k % BLOCK_K == 0 taken for True": TIMES_ZERO,
        "_gemv: W.k % BLOCK_K == 0 taken for True": TIMES_ZERO,
        "as_raised: BY_HALVES taken for False": SAME_VALUES,
        "as_raised: BY_HALVES taken for True": SAME_VALUES,
        "runs_from: W.k % BLOCK_K == 0 taken for False": GENERAL,
        "_load_runs: BITS == 4 taken for False": GENERAL,
        "_load_stretch: W.k % BLOCK_K == 0 taken for False": GENERAL,
        "_load_stretch: W.k % BLOCK_K == 0 taken for True": TIMES_ZERO,
        "_load_stretch: WORDS < 4 taken for True": GENERAL,
        "_load_stretch: WORDS < 4 never True": "these cases have no tile so short that a plane has under four words",
        "_put_together: W.planes.high_bits == 0 taken for False": "it puts the codes' own bits where none are read",
        "_load_codes: P.high_bits taken for True": NOT_USED,
        "_load_block: P.high_bits taken for True": NOT_USED,
        "_load_scales: P.has_minimum taken for True": NOT_USED,
        "_load_scales: P.sub_low_bits taken for True": NOT_USED,
        "_add_part: PART == 0 taken for False": GENERAL,
        "_add_part: ZERO != 0 taken for True": GENERAL,
        "dot_tile: dtype != HELD taken for True": GENERAL,
        "dot_tile: dtype != HELD never True": NO_BFLOAT16,
        "dot_tile: dtype == tl.bfloat16 and P.width < 8 never True": NO_BFLOAT16,
        "load_tile: dtype == tl.float32 never True": IN_FLOAT32,
        **{f"load_tile: P.has_minimum never {way}": IN_FLOAT32 for way in (True, False)},
        "_pick_bytes: _INTERPRETED never False": GPU_INSTRUCTIONS,
        **{f"_pick_bytes: tl.target_info.is_hip() never {way}": GPU_INSTRUCTIONS for way in (True, False)},
        "raised_byte: _INTERPRETED or tl.target_info.is_hip() never False": GPU_INSTRUCTIONS,
        **{f"raised_byte: BITS < 8 never {way}": GPU_INSTRUCTIONS for way in (True, False)},
        "load_tile: factors.dtype == tl.float16 and dtype == tl.float16 taken for False": SAME_VALUES,
        "_shifted_codes: dtype == tl.float16 or (dtype == tl.bfloat16 and BITS == 4) taken for False": GENERAL,
        "_shifted_codes: dtype == tl.float16 or (dtype == tl.bfloat16 and BITS == 4) never False": NO_BFLOAT16,
        "exactly: dtype == tl.bfloat16 never True": NO_BFLOAT16,
        "_narrowed: ROUND_BY_ADDING and dtype == tl.bfloat16 never True": NO_BFLOAT16,
        "_decode: k_cache.dtype != q.dtype and q.dtype.element_ty == tl.bfloat16 and HEAD.is_held never True": (
            NO_BFLOAT16
        ),
    },
}


@pytest.mark.parametrize("part", ["arguments", slow("branches")])
def test_no_mutant_survives_unexplained(part):
    command = [sys.executable, "-m", "tests.mutation.run", part]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    catches = dict(map(json.loads, result.stdout.splitlines()))
    print(f"{sum(map(bool, catches.values()))} of {len(catches)} caught")
    assert {fault for fault, catch in catches.items() if not catch} == set(SURVIVORS[part]) < set(catches)
