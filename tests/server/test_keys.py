import argparse

import pytest
from sglang.srt.server_args import ServerArgs

from sglang_amd_layers.errors import UserError
from sglang_amd_layers.server.keys import split_off


@pytest.fixture(scope="module")
def parser():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    return parser


@pytest.mark.parametrize(
    "flag, variable", [("--api-key", "SGLANG_API_KEY"), ("--admin-api-key", "SGLANG_ADMIN_API_KEY")]
)
def test_a_key_leaves_the_command_line_in_every_spelling(flag, variable):
    for short in (flag[:end] for end in range(4, len(flag) + 1)):
        for words in ([short, "k y"], [flag, "earlier", f"{short}=k y"]):
            assert split_off(["-m", "x", *words, "--port", "1"]) == (["-m", "x", "--port", "1"], {variable: "k y"})


def test_every_other_flag_of_sglangs_stays(parser):
    flags = {flag for action in parser._actions for flag in action.option_strings}
    assert {flag for flag in flags if split_off([flag, "x"]) != ([flag, "x"], {})} == {"--api-key", "--admin-api-key"}


def test_the_flag_still_outranks_a_config_file():
    assert split_off(["--api-key", "k", "--config", "c"]) == (["--config", "c", "--api-key="], {"SGLANG_API_KEY": "k"})


def test_a_flag_without_its_key_is_refused():
    with pytest.raises(UserError, match="has no value"):
        split_off(["--api-key", "--port", "1"])
