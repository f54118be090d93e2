"""The one layout of codes of 4 or 8 bits in int32 words, and how kernels take it apart.

A row of codes is cut into runs of 16 bytes, which are eight 16-bit halves. Half h holds the run's codes h, h + 8 and so
on, from its lowest bits up. So one shift and one mask of a word leave two neighbouring codes where two 16-bit floats
lie, and a run's four words give eight neighbours to the four lanes that a matrix unit wants them in.
"""

import torch
import triton
import triton.language as tl

from .loads import load_inputs, slice_starts

# The most codes in a run, and so what K must be a multiple of.
K_MULTIPLE = 32
# A tile's scales are loaded once for this many codes. An H100 fetches a tile ahead only if each lane has four bytes of
# it, so a larger group's scale is repeated.
_SCALE_SPAN = tl.constexpr(32)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """[..., K] -> int32 [..., K * bits / 32]"""
    planes = codes.to(torch.int16).unflatten(-1, (-1, 16 // bits, 8))
    halves = planes[..., 0, :].clone(memory_format=torch.contiguous_format)
    for plane in range(1, 16 // bits):
        halves |= planes[..., plane, :] << plane * bits
    return halves.flatten(-2).view(torch.int32)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `pack`, in int16."""
    halves = words.contiguous().view(torch.int16).unflatten(-1, (-1, 1, 8))
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=words.device)[:, None]
    return (halves >> shifts).bitwise_and_(2**bits - 1).flatten(-3)


@triton.jit
def load_words(codes: tl.tensor, n: tl.tensor, start: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, 1] -> [BLOCK_N, words]: those that hold BLOCK_K codes from `start` on."""
    at = start // (32 // W.bits) + tl.arange(0, BLOCK_K * W.bits // 32)[None, :]
    words = codes + n.to(tl.int64) * W.row_stride + at
    return tl.load(words) if W.k % BLOCK_K == 0 else tl.load(words, mask=at < W.k * W.bits // 32, other=0)


@triton.jit
def halves_of(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def by_runs(planes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, words, joined planes] -> [BLOCK_N, runs, planes, 4], which is the order of the codes."""
    return planes.reshape(planes.shape[0], planes.shape[1] // 4, 4, 16 // BITS).permute(0, 1, 3, 2)


@triton.jit
def start_sums(runs: tl.tensor, k: tl.tensor) -> tl.tuple:
    """For a `dot_vector`: its words as [1, BLOCK_N, runs, 4], and a sum for each of them in each row."""
    words = runs.reshape(1, runs.shape[0], runs.shape[1], 4)
    return words, tl.zeros((k.shape[0] // runs.shape[1], runs.shape[0], runs.shape[1], 4), tl.float32)


@triton.jit
def plane_inputs(
    x: tl.tensor, k: tl.tensor, PLANE: tl.constexpr, RUNS: tl.constexpr, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Two of [rows, 1, RUNS, 4]: the inputs for one code of each word's low half, and for that of its high half."""
    inputs = load_inputs(x, k + 8 * PLANE + tl.arange(0, 8), None, W, BLOCK_K).to(tl.float32)
    return inputs.reshape(k.shape[0] // RUNS, 1, RUNS, 4, 2).split()


@triton.jit
def dot_slices(
    x: tl.tensor, is_real: tl.tensor, values: tl.tensor, start: tl.tensor, W: tl.constexpr, SLICES: tl.constexpr
) -> tl.tuple:
    """Each wave multiplies its slice of `values`, [BLOCK_N, BLOCK_K]. Gives the sums, and the inputs."""
    BLOCK_K: tl.constexpr = values.shape[1]
    k = slice_starts(start, BLOCK_K, SLICES) + tl.arange(0, BLOCK_K // SLICES)[:, None]
    inputs = load_inputs(x, k, is_real, W, BLOCK_K)
    return tl.dot(values.reshape(values.shape[0], SLICES, BLOCK_K // SLICES).permute(1, 0, 2), inputs), inputs


@triton.jit
def span_starts(start: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """[1, spans]: the codes of a tile whose scales are loaded."""
    SPAN: tl.constexpr = min(W.group, _SCALE_SPAN)
    return start + tl.arange(0, BLOCK_K // SPAN)[None, :] * SPAN


@triton.jit
def spread(values: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, spans] -> [BLOCK_N, BLOCK_K]"""
    BLOCK_N: tl.constexpr = values.shape[0]
    SPANS: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(BLOCK_N, SPANS, BLOCK_K // SPANS).reshape(BLOCK_N, BLOCK_K)
