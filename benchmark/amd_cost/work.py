"""What one turn of each kernel's hot loops has to do, from the arguments of its launch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

from torch import Tensor

from sglang_amd_layers.kernels.attention.heads import Head
from sglang_amd_layers.kernels.quantization.block_layout import BLOCKS
from sglang_amd_layers.kernels.quantization.blocks import planes_of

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
    narrow_bytes: float = 0
    """Of the streamed ones, those of a second plane of bits, of which a lane may load under 8."""

    def tile_bytes(self, lanes: int) -> float:
        """Of one lane, as `Counts.tile_bytes` has them."""
        uncounted = self.narrow_bytes if self.narrow_bytes < 8 * lanes else 0
        return (self.streamed_bytes + self.cached_bytes - uncounted) / lanes


def _value_bytes(loadable: Tensor) -> int:
    """A tensor of whole numbers holds FP8, as bytes or as words."""
    return loadable.itemsize if loadable.is_floating_point() else 1


def _format(loadable: Tensor) -> str:
    return "FP8" if _value_bytes(loadable) == 1 else "16-bit"


def _sizes(launch: SimpleNamespace) -> tuple[int, int]:
    return launch.W.k.value, launch.W.group.value


def _gemm(launch: SimpleNamespace, rows: int, kind: str = "") -> list[Work]:
    """Only the codes count as streamed. The scales would raise a headroom by 5 to 19%."""
    bits, weights, inputs = launch.W.bits.value, launch.BLOCK_N * launch.BLOCK_K, rows * launch.BLOCK_K
    decode = getattr(launch, "DOT_VECTOR", None) or launch.LOAD_TILE
    decoder = decode.__module__.rpartition(".")[2]
    code = {"floats": _format(launch.codes), "integers": f"{bits}-bit integer"}.get(decoder, decoder.upper())
    if launch.W.planes:
        code = next(
            name for name, block in BLOCKS.items() if planes_of(block, *_sizes(launch)) == launch.W.planes
        ).upper()
    size = {1: "one row", 2: "two rows"}.get(rows, "up to 16 rows" if rows <= 16 else "over 16 rows")
    name = f"{code}{kind} GEMM, {size}"
    if decode.__name__ == "dot_pairs":
        name = f"{code} GEMM in pairs, {size if rows == 2 else f'up to {rows} rows'}"
    multiply_adds = weights * rows if rows > 16 else 0
    # In the GEMV, each lane that shares the words of a narrow plane loads all of them.
    shared_bits = -bits % 4 if hasattr(launch, "DOT_VECTOR") else 0
    narrow = weights * (bits % 4) / 8 if hasattr(launch, "LOAD_TILE") else 0
    cached = inputs * launch.x.itemsize + weights * shared_bits / 8
    return [Work(name, weights * bits / 8, cached, multiply_adds, narrow_bytes=narrow)]


def _head(launch: SimpleNamespace) -> Head:
    return Head(*(field.value for field in launch.HEAD))


def _attention(name: str, launch: SimpleNamespace, rows: int, keys: int, source: Tensor) -> Work:
    head = _head(launch)
    name += f", keys of {head.k_size}" * (head.k_size > 128)
    query_bytes = 0 if head.is_held else rows * head.k_size * launch.q.itemsize
    loaded = keys * (head.k_size + (0 if launch.IN_KEYS and source is launch.k_cache else head.block_dv * head.parts))
    # What is read again, by a value's other programs or as the value in a latent cache, is not streamed twice.
    is_latent = launch.k_cache.untyped_storage() is launch.v_cache.untyped_storage() and source is launch.k_cache
    streamed = keys * (head.k_size + (0 if is_latent else head.v_size)) // head.slices
    size = _value_bytes(source)
    return Work(name, streamed * size, query_bytes + (loaded - streamed) * size, marker="v_exp_")


def _decode(launch: SimpleNamespace) -> list[Work]:
    return [
        _attention(f"decode, {_format(launch.k_cache)} KV", launch, launch.BLOCK_M, launch.BLOCK_KV, launch.k_cache)
    ]


def _extend(launch: SimpleNamespace) -> list[Work]:
    head, is_split = _head(launch), launch.partials is not None

    def part(name: str, keys: int, source: Tensor) -> Work:
        kind = f"split extend of {launch.BLOCK_M} rows" if is_split else "extend"
        work = _attention(f"{kind}, {name}", launch, launch.BLOCK_M, keys, source)
        if is_split and launch.BLOCK_M <= 32:
            # A request's drafts wait for memory, as decode does.
            return work
        return replace(work, multiply_adds=launch.BLOCK_M * keys * (head.k_size + head.v_size) // head.slices)

    prefix = part(f"{_format(launch.k_cache)} prefix", launch.BLOCK_KV, launch.k_cache)
    fresh = ("new tokens", "diagonal") if head.parts == 1 and not is_split else ("new tokens",)
    return [prefix, *(part(name, launch.BLOCK_KV, launch.k) for name in fresh)]


def _merge(launch: SimpleNamespace, name: str) -> list[Work]:
    return [Work(name, 4 * launch.BLOCK_SPLITS * launch.BLOCK_DV, marker="v_exp_")]


# kernel -> its hot loops, in order
WORK: dict[str, Callable[[SimpleNamespace], list[Work]]] = {
    "_gemv": lambda launch: _gemm(launch, launch.BLOCK_M),
    "_gemm": lambda launch: _gemm(launch, launch.BLOCK_M),
    "_experts_gemv": lambda launch: _gemm(launch, 1, " expert"),
    "_experts_gemm": lambda launch: _gemm(launch, launch.BLOCK_M, " expert"),
    "_sort_pairs": lambda launch: [Work(f"sort by expert, {part}", 4 * launch.CHUNK) for part in ("count", "place")],
    "_decode": _decode,
    "_extend": _extend,
    "_merge": lambda launch: _merge(launch, "merge"),
    "_merge_splits": lambda launch: _merge(launch, "split extend, merge"),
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
        (work, one_turn(loop, work.tile_bytes(lanes)))
        for work, loop in zip(works, _hot_loops(kernel, works[0].marker), strict=True)
    ]
