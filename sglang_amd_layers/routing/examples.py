"""What an op says of itself so that it can be explained, checked, timed and compiled without a server."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..hardware.machine import Machine

Arguments = dict[str, Any]
PREFILL_TOKENS = 2048
# On AMD, Triton compiles a second form of a kernel for a tensor whose storage is this large.
HUGE_BYTES = 2**31
# Not the ops' default, and about the mean square of a quiet row of `Tensors.activations`.
EPS = 1e-5
# Squared, it overflows float16. Trained models keep values of this size in a few channels of a few tokens.
_MASSIVE = 3000


@dataclass(frozen=True)
class Tensors:
    """Makes an example's inputs. On the meta device that costs nothing."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    device: torch.device = field(default_factory=lambda: torch.device("meta"))
    context: int = 4096
    """The length of an example's longest request."""
    huge_pool: bool = False

    @property
    def has_values(self) -> bool:
        return self.device.type != "meta"

    @property
    def is_shrunk(self) -> bool:
        """Whether the examples are kept short, for Triton's interpreter."""
        return self.context < Tensors.context

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if not self.has_values:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return torch.randn(shape, dtype=dtype if dtype.itemsize > 1 else self.dtype, device=self.device).to(dtype)

    def random_bytes(self, *shape: int, below: int = 256) -> Tensor:
        return torch.randint(below, shape, dtype=torch.uint8, device=self.device)

    def activations(self, *shape: int, outliers: bool = True) -> Tensor:
        """Of every four tokens one is quiet, so that a norm's epsilon counts, and one has a massive channel."""
        values = self.random(*shape)
        if self.has_values:
            values[1::4] *= 2**-8
            values[2::4, ..., 0] += _MASSIVE if outliers else 0
        return values

    def slots(self, count: int) -> Tensor:
        """Slots 1 to `count`, shuffled."""
        return (torch.randperm(count) + 1).to(self.device)

    def indptr(self, lengths: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor([0, *accumulate(lengths)], dtype=dtype).to(self.device)

    def caches(self, slots: int, kv_heads: int, head: int, value_head: int = 0) -> Arguments:
        """A KV pool for `self.slots(slots)`."""
        sizes = {"k_cache": head, "v_cache": value_head or head}
        caches = {name: self.random(slots + 1, kv_heads, size, dtype=self.kv_dtype) for name, size in sizes.items()}
        for name, cache in caches.items() if self.huge_pool else ():
            storage = cache.new_empty(HUGE_BYTES // cache.itemsize + cache.numel())
            caches[name] = storage[: cache.numel()].view(cache.shape).copy_(cache)
        return caches

    def packed_qkv(self, tokens: int, q_heads: int, kv_heads: int, head: int) -> list[Tensor]:
        heads = [q_heads, kv_heads, kv_heads]
        # An FP8 pool cannot hold the outliers.
        packed = self.activations(tokens, sum(heads), head, outliers=self.kv_dtype.itemsize > 1)
        return list(packed.split(heads, dim=1))


def tensors_in(arguments: Arguments) -> dict[str, Tensor]:
    """By name. Those inside a named tuple, such as a weight, are named as in "weight.scale"."""
    found = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    for name, value in arguments.items():
        if hasattr(value, "_asdict"):
            found |= {f"{name}.{part}": tensor for part, tensor in tensors_in(value._asdict()).items()}
    return found


Build = Callable[[Tensors], Arguments]


@dataclass(frozen=True)
class Examples:
    build: Callable[..., Arguments]
    """(tensors, rows, **a site's facts) -> the arguments of the op's function."""
    decode_rows: tuple[int, ...] = (1, 13, 40)
    prefill_rows: tuple[int, ...] = (PREFILL_TOKENS,)
    """Between them these reach every launch config, route limit and timing key. `explain` shows the first of each."""
    timed: bool = False
    """Whether `tune` times its routes."""
    mutates: tuple[str, ...] = ()
    """The arguments that hold the result, for an op that works in place."""
    oracle: Callable[[Arguments], Tensor | list[Tensor]] = field(kw_only=True)
    """The float64 results, already sampled, from code that no route shares."""
    sample: Callable[[Tensor], Tensor] = lambda result: result
    mismatch: Callable[[Tensor, Tensor], str | None] | None = None
    """For an op whose result is random: what is wrong with it, given the oracle's chance of each outcome."""
    unbiased: bool = False
    """Whether a result that is rounded towards zero fails the check."""
    faults: Callable[[Machine, Mapping[str, Any]], Iterable[tuple[str, Build]]] = lambda machine, facts: ()
    """Named calls on which faults have shown before, given the facts of one of the model's sites."""
    stress_case: Callable[..., Arguments] | None = None
    """(tensors, **a site's facts) -> one more call, past each round of the kernels' loops. It is never timed."""
    options: tuple[Mapping[str, Any], ...] = ()
    """The facts of a few small sites, which between them use every argument and compile-time branch of the op.

    One may also give `rows`, to reach a kernel that is for that many.
    """
    rotations: Callable[[Arguments], list[Arguments]] | None = None
    """For timing an op that reads only a part of its weights: calls on the same weights that read other parts."""
    rounded_steps: int = 0
    """For a chain of kernels that hand on steps in the first result's dtype: how many. Every result bears them."""
    bytes_moved: Callable[[Arguments], int] | None = None
    """For an op that touches only a part of its tensors: how much it reads and writes."""
