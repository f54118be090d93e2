"""The test device, and float64 oracles that share no code with the package."""

import itertools
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

ROOT = Path(__file__).parent.parent
DOUBLES = ROOT / "tests" / "doubles"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter is wrong for bfloat16.
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)
HALF = [torch.float16, BFLOAT16]
FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]


def slow(*values):
    """A case that only `scripts/test.sh --full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def doubled(aiter=None, **variables):
    """The environment of a process with the test doubles on its path."""
    folders = [
        ROOT / "tests" / "rehearsal" / "site",
        *([DOUBLES / aiter] if aiter else []),
        os.environ.get("PYTHONPATH"),
    ]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))), **variables}


def launched_kernels():
    """The names of the Triton kernels that the package launches, read from its source."""
    shipped = "".join(path.read_text() for path in (ROOT / "sglang_amd_layers" / "kernels").rglob("*.py"))
    return set(re.findall(r"^ +(_\w+)\[", shipped, re.MULTILINE))


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, dtype=dtype, device="meta")


@st.composite
def views(draw, shape):
    """Any permutation, padding, step and offset of a tensor with this shape."""
    order = draw(st.permutations(range(len(shape)))) if draw(st.booleans()) else range(len(shape))
    strides, extent = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(order):
        strides[dim] = extent
        extent *= max(1, shape[dim]) + draw(st.sampled_from([0, 0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    dtype = draw(st.sampled_from([torch.float16] * 5 + [torch.float32]))
    return randn(extent + offset, dtype=dtype).as_strided(shape, strides, offset)


def assert_close(actual, expected, roundings=1):
    """Bounds the RMS error and the largest one by what `roundings` roundings to the output's dtype can cause."""
    assert actual.shape == expected.shape
    if not expected.numel():
        return
    # Float32 sums add an error of their own, which only a float32 output can show.
    unit = roundings * max(torch.finfo(actual.dtype).eps / 2, 1e-6)
    error = actual.double() - expected
    # Rounding errors average 0.42 of the unit, but a short sample can come near the worst case.
    assert error.norm() <= (0.6 if expected.numel() >= 1000 else 1) * unit * expected.norm()
    assert error.abs().max() <= 1.05 * unit * expected.abs().max()


def norm_oracle(x, weight, eps=1e-6):
    x = x.double()
    return x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def linear_oracle(x, weight, bias=None):
    return x.double() @ weight.double().T + (0 if bias is None else bias.double())


def quantized_integers(n, k, bits, group, zeros=True):
    """(weight, scale, zero) for `int_linear`, with scales of both signs, and the float64 weight that they stand for."""
    # Not at the top: the mutation suite imports this file before it puts its copy of the package on the path.
    from sglang_amd_layers import pack_int_weight

    codes, scale = torch.randint(2**bits, (n, k), device=DEVICE), randn(k // group, n) / 2**bits
    zero = torch.randint(2**bits, scale.shape, dtype=torch.uint8, device=DEVICE) if zeros else None
    middle = zero.T.repeat_interleave(group, 1) if zeros else 2 ** (bits - 1)
    return pack_int_weight(codes, bits), scale, zero, (codes - middle) * scale.T.double().repeat_interleave(group, 1)


def attention_oracle(q, keys, values, scale=None, window=None, logit_cap=0, sinks=None):
    """One request, whose queries are its last positions."""
    group = q.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, 1).transpose(0, 1) for x in (keys, values))
    scores = q.double().transpose(0, 1) @ keys.mT * (scale or q.shape[-1] ** -0.5)
    if logit_cap:
        scores = logit_cap * (scores / logit_cap).tanh()
    visible = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device).tril(keys.shape[1] - len(q))
    if window:
        visible = visible.triu(keys.shape[1] - len(q) - window + 1)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_mass = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_mass = log_mass.logaddexp(sinks.double()[:, None, None])
    return ((scores - log_mass).exp() @ values).transpose(0, 1)


def indptr(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=DEVICE)


class Pool:
    """A KV pool with shuffled pages. Slot 0 and every slot that no request owns hold NaN."""

    def __init__(self, lengths, kv_heads, head, dtype=torch.float16, page=1, index_dtype=torch.int64):
        pages = [-(-length // page) for length in lengths]
        order = (torch.randperm(sum(pages) + 2) + 1)[: sum(pages)].split(pages)
        self.slots = [
            (ids[:, None] * page + torch.arange(page)).flatten()[:n] for ids, n in zip(order, lengths, strict=True)
        ]
        used = torch.cat(self.slots)
        wide = torch.full((2, (sum(pages) + 3) * page, kv_heads, head), torch.nan)
        wide[:, used] = torch.randn(2, len(used), kv_heads, head).to(dtype).float()
        self.k, self.v = wide.to(dtype).to(DEVICE)
        self.indptr, self.indices = indptr(lengths), used.to(DEVICE, index_dtype)

    def request(self, i, k_scale=1, v_scale=1):
        keys, values = (cache.double()[self.slots[i].to(DEVICE)] for cache in (self.k, self.v))
        return keys * k_scale, values * v_scale
