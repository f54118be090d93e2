"""A stored failure's sites, as the plans that spell out a weight's format have them, are made again alike."""

import pytest

from sglang_amd_layers.checks.cases import site_cases
from sglang_amd_layers.checks.upgrade import upgraded
from sglang_amd_layers.models.sites import Site

LINEAR = {"dtype": "float16", "n": 256, "k": 512, "bias": False}
EXPERTS = {"dtype": "float16", "experts": 4, "top_k": 2, "hidden": 256, "width": 128, "ranks": 1, "bias": False}


def tables(groups, down_groups, scale_rows, scale_dtype, zeros=False):
    return locals()


@pytest.mark.parametrize(
    "op, facts, formats",
    [
        ("fp8_linear", LINEAR | {"blocks": True}, ["fp8 128x128 float32"]),
        ("fp8_linear", LINEAR | {"blocks": False}, ["fp8 1x0 float32"]),
        ("fp8_linear", LINEAR | {"blocks": False, "per_tensor": True, "for_aiter": True}, ["fp8 0x0 float32"]),
        (
            "int_linear",
            LINEAR | {"bits": 4, "group": 128, "zeros": True, "scale_dtype": "float16"},
            ["int4 1x128 float16 zero_point"],
        ),
        (
            "int_linear",
            LINEAR | {"bits": 8, "group": 512, "zeros": False, "scale_dtype": "float32"},
            ["int8 1x0 float32"],
        ),
        ("experts", EXPERTS, ["float16"] * 2),
        (
            "experts",
            EXPERTS | {"weights": "fp8"} | tables(2, 1, 128, "float32"),
            ["fp8 128x128 float32", "fp8 128x0 float32"],
        ),
        (
            "experts",
            EXPERTS | {"weights": "int4"} | tables(2, 4, 1, "float16", zeros=True),
            ["int4 1x128 float16 zero_point", "int4 1x32 float16 zero_point"],
        ),
        ("experts", EXPERTS | {"weights": "mxfp4"} | tables(8, 4, 1, "uint8"), ["mxfp4 1x32 e8m0"] * 2),
    ],
)
def test_the_failed_call_has_the_same_formats(op, facts, formats):
    call = site_cases(upgraded(Site("layer", op, facts)))[0].call()
    weights = [call.gate_up, call.down] if op == "experts" else [call.weight]
    assert [weight.format.name for weight in weights] == formats
