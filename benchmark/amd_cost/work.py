"""What one turn of each kernel's hot loops has to do, from the arguments of its launch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor

from sglang_amd_layers.kernels.attention.heads import Head

from .assembly import Counts, Loop, one_turn, parse
from .compiler import Launch


@dataclass(frozen=True)
class Work:
    """For one program."""

    name: str
    streamed_bytes: float
    """Those that must come from memory: weights, or keys and values."""
    cached_bytes: float = 0
    """Those that it loads besides, which every program shares or which it has read before."""
    multiply_adds: float = 0
    """Set where the matrix units are the limit, and not memory."""
    marker: str = "_load_"
    """Part of the name of an instruction that the loop has, and its inner loop has not."""


def _value_bytes(loadable: Tensor) -> int:
    """A tensor of whole numbers holds FP8, as bytes or as words."""
    return loadable.itemsize if loadable.is_floating_point() else 1


def _format(loadable: Tensor) -> str:
    return "FP8" if _value_bytes(loadable) == 1 else "16-bit"


def _gemm(launch: SimpleNamespace, rows: int, depth: int, kind: str, value_bytes: float) -> list[Work]:
    weights, inputs = launch.COLUMNS * depth, rows * depth
    size = {1: "one row", 2: "two rows"}.get(rows, "up to 16 rows" if rows <= 16 else "over 16 rows")
    multiply_adds = weights * rows if rows > 16 else 0
    return [Work(f"{kind} GEMM, {size}", weights * value_bytes, inputs * launch.x.itemsize, multiply_adds)]


def _float_gemm(launch: SimpleNamespace, rows: int, depth: int) -> list[Work]:
    return _gemm(launch, rows, depth, _format(launch.weight), _value_bytes(launch.weight))


def _int_gemm(launch: SimpleNamespace) -> list[Work]:
    """Only the codes count as streamed. The scales would raise a headroom by 5 to 19%."""
    return _gemm(launch, launch.ROWS, launch.DEPTH, f"{launch.BITS}-bit integer", launch.BITS / 8)


def _experts(launch: SimpleNamespace, rows: int) -> list[Work]:
    if launch.BITS:
        kind = "MXFP4" if launch.scale.dtype == torch.uint8 else f"{launch.BITS}-bit integer"
    else:
        kind = _format(launch.weight)
    return _gemm(launch, rows, launch.DEPTH, f"{kind} expert", launch.BITS / 8 or _value_bytes(launch.weight))


def _head(launch: SimpleNamespace) -> Head:
    return Head(*(field.value for field in launch.HEAD))


def _attention(name: str, launch: SimpleNamespace, rows: int, keys: int, source: Tensor) -> Work:
    head = _head(launch)
    name += f", keys of {head.k_size}" * (head.k_size > 128)
    query_bytes = 0 if head.is_held else rows * head.k_size * launch.q.itemsize
    loaded = keys * (head.k_size + (0 if launch.IN_KEYS and source is launch.k_cache else head.columns * head.parts))
    # What is read again, by a value's other programs or as the value in a latent cache, is not streamed twice.
    is_latent = launch.k_cache.untyped_storage() is launch.v_cache.untyped_storage() and source is launch.k_cache
    streamed = keys * (head.k_size + (0 if is_latent else head.v_size)) // head.slices
    size = _value_bytes(source)
    return Work(name, streamed * size, query_bytes + (loaded - streamed) * size, marker="v_exp_")


def _decode(launch: SimpleNamespace) -> list[Work]:
    return [_attention(f"decode, {_format(launch.k_cache)} KV", launch, launch.ROWS, launch.KEYS, launch.k_cache)]


def _extend(launch: SimpleNamespace) -> list[Work]:
    head = _head(launch)

    def part(name: str, keys: int, source: Tensor) -> Work:
        work = _attention(f"extend, {name}", launch, launch.ROWS, keys, source)
        return replace(work, multiply_adds=launch.ROWS * keys * (head.k_size + head.v_size) // head.slices)

    prefix = part(f"{_format(launch.k_cache)} prefix", launch.KEYS, launch.k_cache)
    fresh = ("new tokens", "diagonal") if head.parts == 1 else ("new tokens",)
    return [prefix, *(part(name, launch.KEYS, launch.k) for name in fresh)]


# kernel -> its hot loops, in order
WORK: dict[str, Callable[[SimpleNamespace], list[Work]]] = {
    "_one_row_gemm": lambda launch: _float_gemm(launch, 1, launch.DEPTH),
    "_skinny_gemm": lambda launch: _float_gemm(launch, launch.ROWS, launch.SLICES * launch.DEPTH),
    "_few_rows_int_gemm": _int_gemm,
    "_matrix_int_gemm": _int_gemm,
    "_one_row_experts": lambda launch: _experts(launch, 1),
    "_sorted_experts": lambda launch: _experts(launch, launch.ROWS),
    "_sort_pairs": lambda launch: [Work(f"sort by expert, {part}", 4 * launch.CHUNK) for part in ("count", "place")],
    "_decode": _decode,
    "_extend": _extend,
    "_merge": lambda launch: [Work("merge", 4 * launch.PIECES * launch.COLUMNS, marker="v_exp_")],
}


def _hot_loops(kernel: Loop, marker: str) -> list[Loop]:
    """The innermost loops that have the marker. A kernel whose only loop was unrolled away counts as that loop."""
    marked = [loop for loop in kernel.walk() if any(marker in line for line in loop.instructions)]
    return [loop for loop in marked if not any(other in marked for inner in loop.inner for other in inner.walk())]


def turns_of(launch: Launch, wave_size: int) -> list[tuple[Work, Counts]]:
    """One turn of each hot loop. A kernel that has no loop is one turn, and needs no entry in `WORK`."""
    kernel, lanes = parse(launch.assembly), launch.waves * wave_size
    if launch.kernel not in WORK:
        if kernel.inner:
            raise ValueError(f"{launch.kernel} has a loop. Say in {__name__}.WORK what a turn of it does.")
        counts = kernel.counts
        return [(Work(launch.kernel.lstrip("_"), lanes * (counts.loaded_bytes + counts.stored_bytes)), counts)]
    works = WORK[launch.kernel](SimpleNamespace(**launch.arguments))
    return [
        (work, one_turn(loop, (work.streamed_bytes + work.cached_bytes) / lanes))
        for work, loop in zip(works, _hot_loops(kernel, works[0].marker), strict=True)
    ]
