"""Rates the loops of Qwen3-8B, and of two other models' experts, on a card, and holds them to their floors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmark.common import EXPERTS, QWEN3_8B, ROUTER, VERIFIED_HEADS, WIDE_HEADS
from sglang_amd_layers import Machine
from sglang_amd_layers.checks.cases import Case, site_cases
from sglang_amd_layers.kernels.quantization.format import WeightFormat
from sglang_amd_layers.models.dense import dense_sites
from sglang_amd_layers.models.model import ModelShapes
from sglang_amd_layers.models.sites import DECODE_PHASE, Site
from sglang_amd_layers.routing.examples import PREFILL_TOKENS

from .assembly import Counts
from .cards import Card
from .compiler import Launch, compiling_for, our_routes
from .work import turns_of

HEADROOM, SHARE_OF_PEAK = "headroom", "share of the matrix peak"
_ROWS = (1, 16, 128, PREFILL_TOKENS)
_WIDE_HEADS = {"Gemma 3": {"q_heads": 8, "kv_heads": 4, "head": 256}, "MLA": WIDE_HEADS["DeepSeek-V2-Lite"]}
# That of Qwen3.5-27B.
_DELTA_NET = {
    "dtype": "bfloat16", "k_heads": 16, "v_heads": 48, "head": 128, "value_head": 128, "state_dtype": "float32",
    "hidden": 5120,
}  # fmt: skip
# It streams nothing and waits for its reductions, which a count of instructions does not rate.
UNRATED = "_draw"
# (activations, weights)
_PACKED_FORMATS = (
    ("float16", "int4 1x128 float16 zero_point"),
    ("bfloat16", "int4 1x32 bfloat16 zero_point"),
    ("bfloat16", "int8 1x0 bfloat16"),
    ("bfloat16", "q4_k 1x256 float16"),
    ("bfloat16", "q6_k 1x256 float16"),
)


@dataclass(frozen=True)
class Floor:
    rdna: float
    cdna: float | None
    """None for a loop that only RDNA has."""
    programs_per_cu: float = 0


FLOORS = {
    "16-bit GEMM, one row": Floor(2.0, 2.0, programs_per_cu=2),
    "16-bit GEMM, up to 16 rows": Floor(2.0, 2.0, programs_per_cu=2),
    "FP8 GEMM, one row": Floor(1.5, 1.5),
    "FP8 GEMM, up to 16 rows": Floor(1.0, 1.0),
    "4-bit integer GEMM, one row": Floor(2.0, 1.1, programs_per_cu=2),
    "4-bit integer GEMM in pairs, two rows": Floor(1.8, None),
    "4-bit integer GEMM in pairs, up to 4 rows": Floor(1.8, None),
    "4-bit integer GEMM in pairs, up to 8 rows": Floor(1.1, None),
    "4-bit integer GEMM, up to 16 rows": Floor(0.8, 0.45),
    "8-bit integer GEMM, one row": Floor(2.0, 2.0, programs_per_cu=2),
    "8-bit integer GEMM, up to 16 rows": Floor(0.8, 0.8),
    "Q4_K GEMM, one row": Floor(1.8, 1.0, programs_per_cu=2),
    "Q6_K GEMM, one row": Floor(1.8, 1.0, programs_per_cu=2),
    # An MI300X gets 1.7 programs for each CU, of two waves each, from the second GEMM of a hidden size of 2,048.
    "16-bit expert GEMM, one row": Floor(2.0, 2.0, programs_per_cu=1.5),
    "FP8 expert GEMM, one row": Floor(1.5, 1.5),
    "4-bit integer expert GEMM, one row": Floor(2.0, 1.1, programs_per_cu=1.5),
    "8-bit integer expert GEMM, one row": Floor(2.0, 2.0, programs_per_cu=1.5),
    "MXFP4 expert GEMM, one row": Floor(2.0, 1.1, programs_per_cu=2),
    "decode, 16-bit KV": Floor(2.0, 2.0, programs_per_cu=2),
    "decode, FP8 KV": Floor(1.1, 0.9),
    "decode, 16-bit KV, keys of 256": Floor(2.0, 2.0, programs_per_cu=2),
    "decode, 16-bit KV, keys of 576": Floor(1.5, 1.5, programs_per_cu=2),
    "split extend of 16 rows, 16-bit prefix": Floor(2.0, 2.0, programs_per_cu=2),
    "split extend of 32 rows, 16-bit prefix, keys of 256": Floor(1.5, 1.5, programs_per_cu=1),
    "extend, 16-bit prefix": Floor(0.5, 0.28),
    "extend, new tokens": Floor(0.5, 0.28),
    "extend, diagonal": Floor(0.5, 0.28),
}


@dataclass(frozen=True)
class Rating:
    loop: str
    call: str
    kernel: str
    counts: Counts
    """Of one wave in one turn."""
    streamed_bytes: float
    """Of one program in one turn."""
    registers: int
    spills: int
    lds_allocated: int
    waves: int
    programs_per_cu: float
    measure: str
    low: float
    high: float


def _cases(machine: Machine) -> Iterator[tuple[str, Case]]:
    plain = ModelShapes.load(str(QWEN3_8B))
    fp8 = replace(plain, quantization="fp8", fp8_blocks=True, kv_dtype="fp8_e4m3")
    # Triton compiles other code for a KV pool of 2 GiB or more. Only FP8's loops differ much in float16.
    for shapes, pools in ((plain, (False, True)), (fp8, (False, True)), (replace(fp8, dtype="float16"), (True,))):
        for site in dense_sites(shapes, machine):
            for huge_pool in pools if "kv_dtype" in site.facts else (False,):
                label = f"{site.layer}, {shapes.dtype}" + ", pool over 2 GiB" * huge_pool
                yield from ((label, case) for case in site_cases(site, _ROWS, huge_pool=huge_pool))
    for dtype, format in _PACKED_FORMATS:
        for layer, (n, k) in plain.projections.items():
            site = Site(layer, "int_linear", {"dtype": dtype, "n": n, "k": k, "format": format})
            label = f"{layer}, {dtype}, groups of {WeightFormat.named(format).group or k}"
            yield from ((label, case) for case in site_cases(site, (2, 4, 8, *_ROWS)))
    for label, heads in _WIDE_HEADS.items():
        for op in ("decode_attention", "extend_attention"):
            site = Site(label, op, {"dtype": "bfloat16", **heads})
            yield from ((label, case) for case in site_cases(site, (16, PREFILL_TOKENS), huge_pool=True))
    for label, heads in VERIFIED_HEADS.items():
        site = Site(label, "extend_attention", heads | {"dtype": "bfloat16", "drafts": 4}, phases=(DECODE_PHASE,))
        yield from ((f"{label}, drafts", case) for case in site_cases(site, (1, 1), huge_pool=True))
    for label, facts in EXPERTS.items():
        yield from ((label, case) for case in site_cases(Site(label, "experts", facts), (1, 32, PREFILL_TOKENS)))
    yield from (("router", case) for case in site_cases(Site("router", "choose_experts", ROUTER), (1, 1)))
    yield from (("delta net", case) for case in site_cases(Site("delta net", "delta_step", _DELTA_NET), (1, 1)))


def rate(call: str, launch: Launch, card: Card) -> Iterator[Rating]:
    for work, counts in turns_of(launch, card.target.wave_size):
        if work.multiply_adds:
            measure, estimate = SHARE_OF_PEAK, card.share_of_peak(counts, launch.waves, work.multiply_adds)
        else:
            measure, estimate = HEADROOM, card.headroom(counts, launch.waves, work.streamed_bytes)
        yield Rating(
            work.name, call, launch.kernel, counts, work.streamed_bytes, launch.resource("vgpr_count"), launch.spills,
            launch.lds_bytes, launch.waves, launch.programs / card.target.compute_units, measure, *estimate,
        )  # fmt: skip


def survey(card: Card) -> list[Rating]:
    machine, ratings = Machine.for_arch(card.target.name), []
    for label, case in _cases(machine):
        for route in our_routes(case, machine):
            with compiling_for(machine) as launches:
                case.op.function(**case.arguments("meta"), route=route)
            rated = [launch for launch in launches if launch.kernel != UNRATED]
            ratings += [rating for launch in rated for rating in rate(label, launch, card)]
    return list(dict.fromkeys(ratings))


def shortfalls(card: Card, ratings: list[Rating]) -> Iterator[str]:
    expected = {loop for loop, floor in FLOORS.items() if card.target.is_rdna or floor.cdna is not None}
    for loop in sorted(expected - {rating.loop for rating in ratings}):
        yield f"{card.name}: no kernel has the loop {loop!r}"
    for rating in ratings:
        where, floor = f"{card.name}: {rating.loop} ({rating.call})", FLOORS.get(rating.loop, Floor(0, 0))
        least = floor.rdna if card.target.is_rdna else floor.cdna or 0
        if rating.low < least:
            yield f"{where} has a {rating.measure} of {rating.low:.3f}, under its floor of {least}"
        if rating.programs_per_cu < floor.programs_per_cu:
            yield f"{where} has {rating.programs_per_cu:.2f} programs for each CU, under {floor.programs_per_cu}"
        if rating.spills:
            yield f"{where} spills {rating.spills} registers"
