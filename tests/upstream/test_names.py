"""What the plugin knows of SGLang by name. A stale or mistyped name would turn a default off with no error."""

import argparse
import pkgutil

import pytest
from sglang.srt.server_args import ServerArgs

from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU


def test_each_class_that_gets_a_fusion_is_named_by_the_file_that_defines_it():
    from sglang_amd_layers.layers.attention.block import BLOCKS
    from sglang_amd_layers.layers.base import model_class
    from sglang_amd_layers.layers.quantization.gated_mlp import MLPS

    for name in (*BLOCKS, *MLPS):
        assert model_class(object.__new__(pkgutil.resolve_name(f"sglang.srt.models.{name}"))) == name


@pytest.mark.parametrize("flags", [[], ["--model-impl", "transformers"], ["--tp-size", "2"]])
def test_prefill_graphs_are_for_sglangs_default_flags(flags):
    from sglang_amd_layers.plugin.prefill_graphs import has_plain_flags

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert has_plain_flags(parser.parse_args(["--model-path", "dummy", *flags])) == (not flags)
