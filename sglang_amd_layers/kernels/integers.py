"""The one layout of 4- and 8-bit integer weights, and how kernels read it. A weight is (code - zero) * scale.

A row of codes is cut into runs of 16 bytes, which are eight 16-bit halves. Half h holds the run's codes h, h + 8 and so
on, from its lowest bits up. So one shift and one mask of a word leave two neighbouring codes where two 16-bit floats
lie, and a run's four words give eight neighbours to the four lanes that a matrix unit wants them in.
"""

import torch

K_MULTIPLE = 32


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
