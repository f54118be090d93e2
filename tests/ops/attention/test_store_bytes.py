"""SGLang keeps an FP8 KV pool as bytes."""

import pytest
import torch

from sglang_amd_layers.ops.attention.rope import store_kv
from tests.support import DEVICE


@pytest.mark.parametrize("head, offset", [(64, 0), (33, 0), (64, 1)], ids=["in pairs", "odd width", "odd start"])
def test_store_kv_moves_bytes(head, offset):
    values = torch.randint(256, (offset + 2 * 5 * 2 * head,), dtype=torch.uint8, device=DEVICE)
    k, v = values[offset:].view(2, 5, 2, head)
    caches = torch.zeros(2, 8, 2, head, dtype=torch.uint8, device=DEVICE)
    slots = torch.tensor([7, 1, 4, 2, 5], device=DEVICE)
    store_kv(k, v, *caches, slots, route="triton")
    assert torch.equal(caches[:, slots], torch.stack([k, v])) and not caches[:, [0, 3, 6]].any()
