"""A flag that we read before SGLang does must mean what it will mean there."""

import argparse

import pytest
from sglang.srt.server_args import ServerArgs

from sglang_amd_layers.errors import UserError
from sglang_amd_layers.server.flags import read_flags

NUMBERS = (
    "tp_size", "dp_size", "base_gpu_id", "chunked_prefill_size", "cuda_graph_max_bs_decode", "max_running_requests",
    "max_total_tokens", "mem_fraction_static",
)  # fmt: skip
VALUES = ("4", "-1", "0.5", "32k", "25.6k", "1.2347k", "1e3k", "1M", "32Ki", "1.5Ki", "2Mi", "32K", "k", "infk", "many")


@pytest.fixture(scope="module")
def sglang():
    parser = argparse.ArgumentParser(exit_on_error=False)
    ServerArgs.add_cli_args(parser)
    return parser


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_is_read_or_refused_as_sglang_does_it(sglang, name, value):
    flag = f"--{name.replace('_', '-')}"
    try:
        expected = getattr(sglang.parse_args(["--model-path", "dummy", flag, value]), name)
    except argparse.ArgumentError:
        with pytest.raises(UserError, match=flag):
            read_flags([flag, value])
    else:
        assert getattr(read_flags([flag, value]), name) == expected
