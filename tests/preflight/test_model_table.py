"""The manual's table of models, against `explain` and the tests that it counts as evidence."""

import subprocess
import sys

import pytest

from tests import configs
from tests.preflight.test_verdict import explain
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("forked_describer")

OLDER = "RX 6000, 7000, Strix Halo, MI200"
COLUMNS = dict.fromkeys(("gfx1030", "gfx1100", "gfx1151", "gfx90a"), OLDER)
COLUMNS |= {"gfx1201": "RX 9000", "gfx942": "MI300", "gfx950": "MI350"}
CARDS_GIB = (8, 12, 16, 20, 24, 32, 48, 64, 192)
KV_TOKENS = 8192
_GEMMA_4 = {
    "num_hidden_layers": 30, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
    "moe_intermediate_size": 704, "sliding_window": 1024, "attention_k_eq_v": True, "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
}  # fmt: skip
_FAMILY = "test_families.py::test_on_a_simulated_radeon[{}-gfx1100"
_EXPERTS = "TestOnASimulatedRadeon::test_a_checkpoint_agrees_with_transformers[{}]"
# (model, format) in the table -> the config, and the GPU test that serves a small model of its family and format.
ROWS = {
    ("Llama-3.2-3B", "16-bit"): ("Llama-3.2-3B", None, {}, "nothing_but_the_flag[gfx1100-llama]"),
    ("Qwen3-8B", "16-bit"): ("Qwen3-8B", None, {}, "nothing_but_the_flag[gfx1100-qwen3]"),
    ("Qwen3-8B", "FP8"): ("Qwen3-8B", "fp8", {}, "test_fp8_weights[block]"),
    ("Qwen3-8B", "4-bit"): ("Qwen3-8B", "awq", {}, "agrees_with_its_float_copy[awq-"),
    ("Qwen3-32B", "4-bit"): ("Qwen3-32B", "awq", {}, "agrees_with_its_float_copy[awq-"),
    ("Qwen3-30B-A3B", "16-bit"): ("Qwen3-30B-A3B", None, {}, _EXPERTS.format("qwen3_moe")),
    ("Qwen3-30B-A3B", "FP8"): ("Qwen3-30B-A3B", "fp8", {}, _EXPERTS.format("fp8 block")),
    ("Qwen3-30B-A3B", "4-bit"): ("Qwen3-30B-A3B", "awq", {}, _EXPERTS.format("moe-awq")),
    ("gpt-oss-20b", "MXFP4"): ("gpt-oss-20b", None, {}, _EXPERTS.format("mxfp4")),
    ("Gemma-3-4B", "16-bit"): ("Gemma-3-4B", None, {}, _FAMILY.format("gemma3")),
    ("Gemma-4-26B-A4B", "16-bit"): ("Gemma-4", None, _GEMMA_4, _FAMILY.format("gemma4_moe")),
    ("Gemma-4-26B-A4B", "4-bit"): ("Gemma-4", "compressed int4", _GEMMA_4, None),
    ("Qwen3.5-9B", "16-bit"): ("Qwen3.5-9B", None, {}, _FAMILY.format("qwen3_5")),
    ("Qwen3.5-35B-A3B", "4-bit experts"): ("Qwen3.5-35B-A3B", None, {}, _FAMILY.format("qwen3_5_moe 4-bit")),
    ("GLM-4.7-Flash", "4-bit"): (
        "GLM-4.7-Flash", "compressed int4", {"num_hidden_layers": 47}, _FAMILY.format("mla-compressed")
    ),
    ("Qwen3-8B", "Quark FP8"): ("Qwen3-8B", "quark fp8", {}, None),
    ("Qwen3-8B", "Quark MXFP4"): ("Qwen3-8B", "quark mxfp4", {}, None),
    ("any", "bitsandbytes"): ("Qwen3-8B", "bitsandbytes", {}, None),
}  # fmt: skip
_LIGHT = ("norm", "RoPE", "KV write", "activation", "router", "encoder", "masked attention", "linear attention")


def table_in(page, columns):
    lines = [line for line in (ROOT / page).read_text().splitlines() if line.count("|") == columns + 1]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {(row["Model"], row["Format"]): row for row in (dict(zip(header, row, strict=True)) for row in rows)}


def published():
    return table_in("docs/guide/will-it-fit.md", 10)


def folder_of(folder, key):
    model, form, changes, _ = ROWS[key]
    return configs.write(folder, model, form, **changes)


def who_runs_it(answer):
    """Judged by the projections, the experts and attention."""
    if not answer["verdict"]["starts"]:
        return "refused"
    heavy = [layer for layer in answer["layers"] if not any(name in layer["name"] for name in _LIGHT)]
    routes = {layer[phase]["route"].partition("_")[0] for layer in heavy for phase in ("decode", "prefill")}
    return "unknown" if "stock" in routes else "mixed" if "aiter" in routes else "ours"


def test_every_row_is_checked():
    assert list(published()) == list(ROWS)


def test_the_readme_repeats_some_of_them():
    short, whole = table_in("README.md", 4), published()
    assert short and all(row.items() <= whole[key].items() for key, row in short.items())


@pytest.mark.full
@pytest.mark.parametrize("arch", COLUMNS)
def test_a_column(tmp_path, arch):
    found = {key: who_runs_it(explain(folder_of(tmp_path, key), arch)) for key in ROWS}
    assert found == {key: row[COLUMNS[arch]] for key, row in published().items()}


@pytest.mark.full
@pytest.mark.parametrize("key", ROWS, ids=" ".join)
def test_the_memory(tmp_path, key):
    """It is stated for the rows that we run on every target."""
    row, folder = published()[key], folder_of(tmp_path, key)
    if row[OLDER] != "ours":
        assert row["Weights"] == row["Card"] == ""
        return
    card = int(row["Card"])
    enough, smaller = (
        explain(folder, "gfx1100", "--memory-gib", gib)["verdict"]
        for gib in (card, max(gib for gib in (4, *CARDS_GIB) if gib < card))
    )
    assert f"{enough['weights_gib']:.1f}" == row["Weights"]
    assert (smaller["kv_tokens"] or 0) < KV_TOKENS <= enough["kv_tokens"]


@pytest.mark.full
def test_the_evidence():
    collect = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", "tests/serving", "tests/rehearsal"]
    gpu_tests = subprocess.check_output(collect, cwd=ROOT, text=True)
    for key, row in published().items():
        test = ROWS[key][-1]
        assert row["Evidence"] == ("served" if test else "config"), key
        assert not test or test in gpu_tests, key
