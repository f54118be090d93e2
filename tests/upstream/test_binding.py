"""Our attention backend reads SGLang's arguments by name, so their order and spelling at the call do not count."""

import functools
import inspect

import pytest
import torch

from sglang_amd_layers.errors import UserError
from sglang_amd_layers.ops.attention.attention import DECODE
from tests.servers import ON_THE_CPU
from tests.support import Pool, assert_close, attention_oracle, randn

pytestmark = ON_THE_CPU


def backend_over(change):
    """Ours, as over a release whose decode kernel has other parameters. Also gives the calls that reach that kernel."""
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    from sglang_amd_layers.layers.attention import backend as attention

    names, calls = change(list(inspect.signature(decode_attention_fwd).parameters)), []
    kernel = functools.wraps(decode_attention_fwd)(lambda **given: calls.append(given))
    kernel.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in names]
    )
    backend = object.__new__(attention.TritonAttnBackend)
    backend.stock_reason, backend._stock_decode = None, kernel
    backend._decode_binder = attention.Binder(kernel, *attention._DECODE_READS, *attention._SCORING)
    return backend, names, calls


def decode_call():
    pool, q = Pool([9], 1, 32), randn(1, 2, 32)
    call = {
        "q": q, "k_buffer": pool.k, "v_buffer": pool.v, "o": torch.zeros_like(q), "kv_indptr": pool.indptr,
        "kv_indices": pool.indices, "sm_scale": 0.3, "k_scale": 1.0, "v_scale": 1.0,
    }  # fmt: skip
    return call, attention_oracle(q, *pool.request(0), scale=0.3)


@pytest.mark.parametrize("by_name", [False, True])
def test_parameters_in_another_order(by_name):
    (backend, names, calls), (call, expected) = backend_over(lambda names: names[::-1]), decode_call()
    backend._decode(**call) if by_name else backend._decode(*map(call.get, names))
    assert_close(call["o"], expected, 2)
    assert not calls


def test_a_new_parameter_sends_the_call_to_sglang():
    (backend, names, calls), (call, _) = backend_over(lambda names: ["alibi", *names]), decode_call()
    backend._decode(*map((call | {"alibi": 0.5}).get, names))
    assert calls[0]["alibi"] == 0.5 and DECODE.counts["stock"].why == "uses alibi" and not call["o"].any()


def test_a_renamed_parameter_stops_the_start():
    with pytest.raises(UserError, match="decode_attention_fwd takes no `sm_scale`"):
        backend_over(lambda names: [name.replace("sm_scale", "scale") for name in names])
