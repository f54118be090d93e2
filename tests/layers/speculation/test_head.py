"""The draft's 4-bit weights, and the part of the vocabulary that its head has rows for."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_amd_layers.kernels.quantization.weight import Weight
from sglang_amd_layers.layers.speculation.vocabulary import ROWS, Vocabulary
from tests.servers import ON_THE_CPU
from tests.support import DEVICE, randn

# On a GPU, SGLang's layers cannot be imported without sgl_kernel or the plugin's stand-in.
pytestmark = ON_THE_CPU
VOCABULARY, HIDDEN = ROWS + 500, 128


def layer_of(weight):
    layer = torch.nn.Module()
    layer.weight, layer.embedding_dim = torch.nn.Parameter(weight.clone(), requires_grad=False), weight.shape[1]
    return layer


@pytest.mark.parametrize("k", [128, 384])
def test_each_weight_is_within_half_a_step(k):
    from sglang_amd_layers.layers.speculation.four_bits import round_in_place

    weight = randn(1100, k) * randn(1100, 1)
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 1, -weight[2].abs() - 1
    layer = layer_of(weight)
    round_in_place(layer)
    stored = Weight(layer.quant_method.packing.format, layer.qweight, layer.int_scale, layer.int_zero)
    groups = weight.double().view(1100, -1, 128)
    steps = (groups.amax(2, True).clamp(min=0) - groups.amin(2, True).clamp(max=0)) / 15
    assert ((stored.dequantize(torch.float32).view_as(groups) - groups).abs() <= 0.51 * steps + 2**-24).all()
    assert not hasattr(layer, "weight")


@given(st.lists(st.lists(st.integers(-2, 45), max_size=6), max_size=12))
def test_the_commonest_tokens_stay_and_no_token_has_two_rows(requests):
    vocabulary = Vocabulary(40, rows=16)
    for seen in requests:
        before = vocabulary.tokens.copy()
        rows, new = vocabulary.admit(seen)
        assert set(new) == {token for token in seen if 0 <= token < 40} - set(before)
        before[rows] = new
        assert before.tolist() == vocabulary.tokens.tolist() and before[:8].tolist() == list(range(8))
        assert len(set(before)) == 16


def test_a_prompt_with_more_new_tokens_than_rows_fills_only_the_free_ones():
    vocabulary = Vocabulary(40, rows=16)
    vocabulary.admit(range(40))
    assert sorted(vocabulary.tokens) == [*range(8), *range(16, 24)]


def proposed(head, weight, tokens):
    """What the head makes of hidden states that each point at one token."""
    return head.quant_method.apply(head, weight[tokens]).argmax(1).tolist()


def step(is_prompt, **request):
    return SimpleNamespace(forward_mode=SimpleNamespace(is_extend=lambda: is_prompt), reqs=[SimpleNamespace(**request)])


@pytest.mark.parametrize("is_packed", [False, True], ids=["a 16-bit head", "a 4-bit head"])
def test_a_late_token_is_proposed_once_a_request_has_used_it(is_packed):
    from sglang_amd_layers.layers.speculation.four_bits import round_in_place
    from sglang_amd_layers.layers.speculation.head import DraftHead

    weight = randn(VOCABULARY, HIDDEN)
    source, (common, read, emitted) = layer_of(weight), (7, ROWS + 3, VOCABULARY - 1)
    if is_packed:
        round_in_place(source)
        source.weight = source.qweight
    head = DraftHead(source, VOCABULARY)
    addresses = [tensor.data_ptr() for tensor in (head.qweight, head.int_scale, head.tokens)]
    head.follow(step(True, origin_input_ids=[1, read]))
    first = proposed(head, weight, [common, read, emitted])
    assert first[:2] == [common, read] and first[2] != emitted
    for _ in range(16):
        head.follow(step(False, output_ids=[emitted, 2]))
    assert proposed(head, weight, [common, read, emitted]) == [common, read, emitted]
    assert addresses == [tensor.data_ptr() for tensor in (head.qweight, head.int_scale, head.tokens)]
    assert len(head.qweight) == ROWS and list(head.children()) == []


def test_a_token_map_is_kept_as_it_is():
    from sglang_amd_layers.layers.speculation.head import DraftHead

    weight = randn(300, HIDDEN)
    head = DraftHead(layer_of(weight), 300, torch.tensor([250, 3, 40], device=DEVICE))
    head.follow(step(True, origin_input_ids=[9]))
    assert proposed(head, weight, [3, 250]) == [3, 250] and proposed(head, weight, [9])[0] in (3, 40, 250)
