"""Random weights in each format, their float64 oracle, and the calls that quantized linear layers are checked on."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.quantization.block_layout import BLOCKS, LEVELS, Block, row_words, table_starts
from ...kernels.quantization.format import FP8_BLOCKS, FP8_CHANNELS, FP8_TENSOR, WeightFormat
from ...kernels.quantization.weight import Weight
from ...routing.examples import Arguments, Examples, Tensors
from ..activation import activation_oracle
from ..gemm.call import gemm_inputs, gemm_oracle, sampled_rows

_MXFP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _integers(words: Tensor, bits: int) -> Tensor:
    """[N, words] -> [N, K], each code from the place that the layout gives it."""
    k = torch.arange(32 * words.shape[1] // bits, device=words.device)
    run, place = k // (128 // bits), k % (128 // bits)
    bit = 128 * run + 16 * (place % 8) + bits * (place // 8)
    return words[:, bit // 32] >> (bit % 32).int() & 2**bits - 1


def _mxfp4(words: Tensor, bits: int) -> Tensor:
    """Read as integers, the two codes of a byte are eight apart. Each one's magnitude is in the other's nibble."""
    low, high = _integers(words, bits).unflatten(1, (-1, 2, 8)).unbind(2)
    magnitudes, signs = torch.stack([high % 8, low // 2], 2).flatten(1), torch.stack([low % 2, high // 8], 2).flatten(1)
    return words.new_tensor(_MXFP4_MAGNITUDES, dtype=torch.float64)[magnitudes] * (1 - 2 * signs)


class _Example(NamedTuple):
    values: Callable[[Tensor, int], Tensor]
    """What stored codes stand for. On purpose it shares no code with the kernels."""
    size: float
    """About that of a random code."""


_CODES = {
    ("fp", 8): _Example(lambda codes, bits: codes, 100),
    ("int", 4): _Example(_integers, 6),
    ("int", 8): _Example(_integers, 100),
    ("mxfp", 4): _Example(_mxfp4, 3),
}


def _blocks(words: Tensor, table: Tensor, block: Block, group: int) -> Tensor:
    """[N, words] and [N, entries] -> [N, K], with each number of a weight read from where the layout puts it."""
    runs, low = words.shape[1] // block.bits, 4 if block.bits >= 4 else 2
    at = torch.arange(32 * runs, device=words.device)
    run = at // 32

    def code_part(before: int, bits: int) -> Tensor:
        stored = words[:, runs * before + run * bits // 4 * 4 + at % 8 // 2]
        return stored >> (16 * (at % 2) + at % 32 // 8 * 4 + run * bits % 4).int() & 2**bits - 1

    def sub_part(start: int, bits: int) -> Tensor:
        return table[:, start + run * bits // 16].int() >> (run * bits % 16).int() & 2**bits - 1

    codes = code_part(0, low) + (2**low * code_part(low, block.bits - low) if block.bits > low else 0)
    values = words.new_tensor(LEVELS)[codes] if block.has_levels else codes - block.zero
    floats = table[:, -(1 + block.has_minimum) * len(at) // group :].view(torch.float16).double()
    scale, minimum = floats[:, at // group], floats[:, (len(at) + at) // group] if block.has_minimum else 0
    if block.sub_group:
        parts, size = 32 // block.sub_group, 2**block.sub_bits
        bits = parts * (1 + block.has_minimum) * block.sub_bits
        subs = sub_part(0, 8) + 256 * sub_part(-(-runs // 2), 4) if bits == 12 else sub_part(0, max(8, bits))
        place = (at % 32 // block.sub_group).int()
        scale *= subs // size**place % size - block.sub_zero
        minimum *= subs // size ** (place + parts) % size
    return scale * values - minimum


def weight_oracle(weight: Weight, rows: slice | Tensor = slice(None)) -> Tensor:
    """Some of the rows of an [N, K] weight, in float64."""
    format, codes, scale, offset = weight
    if format.code in BLOCKS:
        return _blocks(codes[rows], scale.T[rows], BLOCKS[format.code], format.group)
    if scale is None:
        return codes[rows].double()
    values = _CODES[format.code, format.bits].values(codes[rows], format.bits).double()
    n, k = len(codes), values.shape[1]
    of_row = torch.arange(n, device=codes.device)[rows, None] // (format.scale_rows or n)
    of_column = torch.arange(k, device=codes.device) // (format.group or k)
    if format.code == "int":
        values -= 2 ** (format.bits - 1) if offset is None else offset[of_column, of_row]
    factors = scale[of_column, of_row].double()
    return values * (2.0 ** (factors - 127) if format.scale == "e8m0" else factors)


def _random_scale(make: Tensors, format: WeightFormat, shape: tuple[int, ...], size: float) -> Tensor:
    scale = make.random(*shape, dtype=torch.float32)
    if format.scale == "e8m0":
        return (scale.clamp(-1, 1) + 127 + math.log2(size)).round()
    # Those of packed codes have both signs, as in symmetric checkpoints.
    scale = (scale + scale.sign()) / 2 * size
    return scale if format.is_packed else scale.abs()


def _random_blocks(make: Tensors, format: WeightFormat, block: Block, shape: tuple[int, ...], size: float) -> Weight:
    *experts, n, k = shape
    _, _, scales, minimums, entries = table_starts(block, k, format.group)
    middle = 128 if block.has_levels else 2 ** (block.bits - 1)
    step = size / middle / 2 ** max(0, block.sub_bits - 1)
    floats = _random_scale(make, format, (*experts, entries - scales, n), step)
    floats[..., minimums - scales :, :] *= middle
    table = make.random_bytes(*experts, entries, 2 * n).view(torch.int16)
    table[..., scales:, :] = floats.half().view(torch.int16)
    return Weight(format, make.random_bytes(*experts, n, 4 * row_words(block, k)).view(torch.int32), table)


def random_weight(make: Tensors, format: WeightFormat, shape: tuple[int, ...], size: float = 1) -> Weight:
    """`shape` is [..., N, K]. Its values are about `size`, and its codes cover all that the format has."""
    *experts, n, k = shape
    if not format.scale:
        return Weight(format, make.random(*shape).mul_(size))
    if format.block_type:
        return _random_blocks(make, format, format.block_type, shape, size)
    (_, dtype), (table, scale_dtype), *_ = format.tensors(n, k).values()
    codes = make.random_bytes(*experts, n, k * format.bits // 8)
    if format.code == "fp":
        # The two codes that stand for NaN.
        codes.clamp_(max=254).view(torch.int8).clamp_(max=126)
    groups, columns = table
    scale = _random_scale(make, format, (*experts, groups, columns), size / _CODES[format.code, format.bits].size)
    # What follows the last group is NaN, for a kernel that reads past it.
    padded = torch.cat([scale.flatten(), scale.new_full((columns,), torch.nan)]).to(scale_dtype)
    offset = make.random_bytes(*scale.shape, below=2**format.bits) if format.offset else None
    return Weight(format, codes.view(dtype), padded[: scale.numel()].view(scale.shape), offset)


def example(
    make: Tensors, rows: int, n: int, k: int, format: str, bias: bool = False, for_aiter: bool = False,
    activation: str = "",
) -> Arguments:  # fmt: skip
    weight = random_weight(make, WeightFormat.named(format), (n, k))
    arguments = gemm_inputs(make, rows, n, k, bias)
    if not weight.format.is_packed:
        if weight.format.group or for_aiter:
            # One size for all that share a scale. AITER's 8-bit copy is then exact, so no tolerance is wider.
            sizes = make.random(rows if weight.format.scale_rows else 1, len(weight.scale)).abs() + 0.25
            sizes = sizes.repeat_interleave(weight.format.group or k, 1)[:, :k]
            arguments["x"] = sizes.copysign(arguments["x"]).contiguous()
        # A layer keeps its FP8 scales as the checkpoint has them, with K last.
        weight = weight._replace(scale=weight.scale.T.clone(memory_format=torch.contiguous_format).T)
    if activation:
        # Gates of about 1, where an activation is curved.
        arguments = {name: None if value is None else value / k**0.5 for name, value in arguments.items()}
        arguments["activation"] = activation
    return arguments | {"weight": weight}


def _oracle(arguments: Arguments) -> Tensor:
    weight = arguments["weight"]
    product = gemm_oracle(arguments, len(weight.codes), lambda rows: weight_oracle(weight, rows))
    if kind := arguments.get("activation"):
        gate, up = product.chunk(2, 1)
        return activation_oracle(gate, kind) * up
    return product


def _examples(decode_rows: tuple[int, ...], *options: dict[str, Any]) -> Examples:
    return Examples(example, decode_rows, timed=True, oracle=_oracle, sample=sampled_rows, options=options)


FP8_EXAMPLES = _examples(
    (1, 13, 24, 60, 120),
    {"n": 256, "k": 1024, "format": FP8_BLOCKS.name, "bias": True},
    {"n": 200, "k": 328, "format": FP8_CHANNELS.name, "bias": True},
    {"n": 200, "k": 328, "format": FP8_TENSOR.name},
    {"n": 134, "k": 2112, "format": FP8_BLOCKS.name, "bias": True, "rows": 1},
    {"n": 264, "k": 256, "format": FP8_BLOCKS.name, "activation": "silu", "rows": 1},
    {"n": 70, "k": 330, "format": FP8_CHANNELS.name, "rows": 1},
)
PACKED_EXAMPLES = _examples(
    # The split of K halves as the blocks of rows double, so from 24 on each has twice the blocks of the last.
    (1, 2, 3, 7, 13, 24, 40, 100, 250),
    {"n": 256, "k": 1024, "format": "int4 1x128 float16 zero_point", "bias": True},
    {"n": 200, "k": 352, "format": "int4 1x32 float16 zero_point", "bias": True, "activation": "silu"},
    {"n": 200, "k": 352, "format": "int8 1x0 float32"},
    {"n": 134, "k": 2112, "format": "int4 1x64 float16 zero_point", "bias": True, "rows": 2},
    {"n": 40, "k": 2048, "format": "int8 1x128 float16", "rows": 4},
    {"n": 200, "k": 352, "format": "int8 1x0 float32", "activation": "gelu_tanh", "rows": 1},
    {"n": 40, "k": 768, "format": "q4_k 1x256 float16", "rows": 1},
    {"n": 40, "k": 384, "format": "q6_k 1x128 float16", "rows": 3},
    {"n": 40, "k": 512, "format": "q2_k 1x256 float16", "rows": 13},
    {"n": 40, "k": 512, "format": "q3_k 1x256 float16", "rows": 1},
    {"n": 40, "k": 352, "format": "iq4_nl 1x32 float16", "rows": 13},
)
