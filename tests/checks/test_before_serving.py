"""Real servers that start with no `doctor` run, or with no description of their model."""

import json
import os

import pytest
import transformers

from sglang_amd_layers import Machine
from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.reference import load_reference
from sglang_amd_layers.checks import plan
from sglang_amd_layers.errors import UserError
from sglang_amd_layers.models.model import FALLBACK_SHAPES, Model
from sglang_amd_layers.settings import HOOKS, SKIP_CHECK, STOCK
from tests import checkpoints
from tests.servers import NO_INTERPRETER, ON_THE_CPU, cli, serve, token_prompts
from tests.support import ROOT, doubled

pytestmark = [ON_THE_CPU, pytest.mark.full]


def instinct(**variables):
    return doubled("strict", REHEARSE_ROUTES_ONLY="gfx942", **NO_INTERPRETER, **variables)


def after_the_doubles(tmp_path, code):
    """The variables of processes that run this code at their start, where `hooks.patches` is at hand."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text((ROOT / "tests/rehearsal/site/sitecustomize.py").read_text() + code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), doubled()["PYTHONPATH"]])}


def last_words(model, *flags, env, tmp_path):
    """Of a server that must not start."""
    with pytest.raises(UserError), serve(model, *flags, log=tmp_path / "refused.log", env=env):
        pass
    return (tmp_path / "refused.log").read_text()


def test_a_faulty_route_of_aiters_never_serves_and_stays_disabled_for_another_model(tmp_path):
    model, other = checkpoints.seeded(tmp_path / "model"), checkpoints.seeded(tmp_path / "other", hidden_size=512)
    env = instinct(AITER_DOUBLE_FAULT="rmsnorm:wrong:256")
    with serve(model, log=tmp_path / "server.log", env=env) as server:
        assert server.error(load_reference(model), token_prompts(5, 40)).within(parity.DRIFT_BOUNDS["float16"])
        routes = server.routes()
    assert (routes["rms_norm"], routes["linear"]) == ({"torch"}, {"aiter"})

    def status(env):
        rows = json.loads(cli("doctor", "--model", other, "--json", env=env).stdout)["routes"]
        return next(row["status"] for row in rows if (row["op"], row["library"]) == ("rms_norm", "aiter"))

    assert status(env) == "barred"
    norm = json.loads(cli("explain", "--model", other, "--json", env=env).stdout)["layers"][0]
    assert "disabled" in norm["decode"]["rejected"]["aiter"]
    assert status(instinct()) == "passed"


@pytest.mark.parametrize("faults", ["delta rule", "delta rule, no description"])
def test_a_faulty_delta_net_stops_the_first_start(tmp_path, faults):
    model = checkpoints.seeded(tmp_path / "model", "qwen3_5")
    plant = "".join(f"hooks.patches |= __import__('planted_faults').FAULTS[{one!r}]\n" for one in faults.split(", "))
    env = after_the_doubles(tmp_path, plant) | {"INTERPRET_HYBRIDS": "1", "REHEARSE_ROUTES_ONLY": "gfx1100"}
    env[STOCK] = ",".join({*HOOKS} - {"linear_attention"})
    log = last_words(model, env=env, tmp_path=tmp_path)
    assert "gated delta net failed a check" in log and ("generic shapes" in log) == ("no description" in faults)


def test_an_encoder_that_was_not_described_is_refused_until_its_prompts_are_whole(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["position_embedding_type"] = "absolute"
    transformers.BertModel(transformers.BertConfig(vocab_size=320, **sizes)).save_pretrained(model := tmp_path / "bert")
    checkpoints.save_tokenizer(model)
    env, fix = (
        doubled(PLANTED_FAULT="no description", **NO_INTERPRETER),
        "--disable-radix-cache --chunked-prefill-size -1 --max-prefill-tokens 4096",
    )
    assert f"Pass {fix}." in last_words(model, "--is-embedding", env=env, tmp_path=tmp_path)
    with serve(model, "--is-embedding", *fix.split(), log=tmp_path / "server.log", env=env) as server:
        assert len(server.post("/v1/embeddings", model="default", input="A GPU").json()["data"][0]["embedding"]) == 64


def test_fp8_layers_that_mla_reads_back_go_to_no_disabled_or_unfit_route(tmp_path, pretend):
    model, _ = checkpoints.seeded_fp8(tmp_path, "block", family="glm4_moe_lite")
    undescribed = instinct(PLANTED_FAULT="no description", **{SKIP_CHECK: "1"})
    assert f"Set {STOCK}=fp8." in last_words(model, env=undescribed, tmp_path=tmp_path)
    pretend("gfx942", "strict")
    with plan.editing(Machine.detect(), Model(FALLBACK_SHAPES)) as stored:
        stored.findings.disabled["fp8_linear"] = {"aiter": "it hung"}
    verdict = json.loads(cli("explain", "--model", model, "--json", env=instinct()).stdout)["verdict"]
    assert not verdict["starts"] and "it hung. Set SGLANG_USE_AITER=0" in verdict["why"][0]


WIDE_NORM_IS_WRONG = """
def spoil(module):
    def off_at_one_width(run):
        return lambda x, weight, *rest, **tiles: run(x, weight * (1.01 if len(weight) == 256 else 1), *rest, **tiles)

    triton = module.RMS_NORM.routes["triton"]
    module.RMS_NORM.routes["triton"] = __import__("dataclasses").replace(triton, run=off_at_one_width(triton.run))

hooks.patches["sglang_amd_layers.ops.norm"] = spoil
hooks.patches["sglang_amd_layers.checks.before_serving"] = lambda module: vars(module).update(
    _TIMEOUTS=module.Timeouts(1200)
)
"""


def test_a_model_that_was_not_described_is_checked_once_it_is_built(tmp_path):
    """Our norm is right at the generic shapes that the launcher tries, and wrong at this model's."""
    model, env = checkpoints.seeded(tmp_path / "model"), after_the_doubles(tmp_path, WIDE_NORM_IS_WRONG)
    env |= {"PLANTED_FAULT": "no description", "REHEARSE_ROUTES_ONLY": "gfx1100", STOCK: ",".join({*HOOKS} - {"norm"})}
    with serve(model, log=tmp_path / "server.log", env=env) as server:
        assert server.routes()["rms_norm"] == {"torch"}
    before, _, after = server.log.read_text().partition("Load weight end")
    assert "Not using rms_norm" not in before and "Not using rms_norm on triton: wrong numbers" in after


MENDED_WINDOW = """
def mend(module):
    stock = module.TritonAttnBackend._window_rails

    def rails(backend, *args, with_offsets, **kwargs):
        before = backend.window_lengths
        # Only decode has no use for offsets.
        backend.window_lengths = {name: length + (not with_offsets) for name, length in before.items()}
        try:
            return stock(backend, *args, with_offsets=with_offsets, **kwargs)
        finally:
            backend.window_lengths = before

    module.TritonAttnBackend._window_rails = rails

hooks.patches["sglang.srt.layers.attention.triton_backend"] = mend
"""


def test_a_window_is_right_once_sglang_has_mended_it(tmp_path):
    model = checkpoints.seeded(tmp_path / "model", "gemma2")
    with serve(
        model, log=tmp_path / "server.log", env=after_the_doubles(tmp_path, MENDED_WINDOW) | NO_INTERPRETER
    ) as server:
        assert server.error(load_reference(model), token_prompts(5, 40)).within(parity.DRIFT_BOUNDS["float16"])
        assert "decode_attention" in server.routes()
