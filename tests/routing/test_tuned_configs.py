"""Which launch config a call gets: the one being timed, a stored winner, or the rule's."""

from dataclasses import asdict, replace

from sglang_amd_layers import Machine
from sglang_amd_layers.ops.gemm.linear import LINEAR
from sglang_amd_layers.routing.op import Findings, adopt
from tests.support import meta

MACHINE = replace(Machine.for_arch("gfx1100"), device_name="a card")
CALL = LINEAR.call(x=meta(16, 4096), weight=meta(4096, 4096))


def config():
    return LINEAR.choose(CALL, MACHINE, "triton").config


def store(winner):
    adopt(Findings(configs={"linear": {CALL.timing_key: [asdict(winner)]}}))


def test_a_stored_winner_is_followed_only_if_tune_could_have_chosen_it():
    default = config()
    store(winner := default.candidates()["more columns"])
    assert config() == winner != default
    store(replace(default, block_n=2**20))
    assert config() == default


def test_a_config_is_tried_only_within_the_block():
    default = config()
    with LINEAR.trying(other := default.candidates()["more waves"]):
        assert config() == other != default
    assert config() == default
