import argparse
import getpass
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.server_args import ServerArgs, redact_secret_cli_args

from sglang_amd_layers.utils.redaction import anonymous, hide, secrets_in, without_secrets


def test_flags_lose_their_secrets_and_nothing_else():
    flags = ["--admin-api-key", "a", "--hf-token=b", "--max-total-tokens", "9", "--apikey", "c", "--x=s3://me:pw@host"]
    assert without_secrets(flags) == [
        "--admin-api-key", "***", "--hf-token=***", "--max-total-tokens", "9", "--apikey", "***", "--x=s3://***@host",
    ]  # fmt: skip


def test_we_hide_what_sglang_does_in_every_abbreviation_and_one_flag_more():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags = {flag for action in parser._actions for flag in action.option_strings}
    theirs = {flag for flag in flags if "x" not in redact_secret_cli_args([flag, "x"], parser)}
    assert {flag for flag in flags if any(secrets_in([flag, "x"]))} == theirs | {"--watermark-config"}
    for short in {flag[:end] for flag in theirs for end in range(3, len(flag))} - flags:
        assert without_secrets([short, "x", f"{short}=y"]) == [short, "***", f"{short}=***"]


@given(st.text("abc019-_=+/.$ \\", min_size=8))
def test_a_key_of_any_form_is_hidden(key):
    for flags in (["--api-key", key], [f"--api-key={key}"]):
        assert without_secrets(flags)[-1] in ("***", "--api-key=***")
        assert hide(f"got 'x{key}x'", secrets_in(flags)) == "got 'x***x'"


def test_a_short_key_is_hidden_as_a_word_and_a_switch_is_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh\n")
    monkeypatch.setenv("SGLANG_LOG_DECODE_GRAPH_KEY", "1")
    assert hide("pytest sent test and hf_abcdefgh 1 time", ["test"]) == "pytest sent *** and *** 1 time"


@pytest.mark.parametrize("home, shown", [("/data/ada", "~/x.py"), ("/", "/data/USER/x.py")])
def test_what_is_shared_names_no_user_home_or_host(monkeypatch, home, shown):
    monkeypatch.setenv("HOME", home)
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "adas-rig")
    text = "/data/ada/x.py, /home/other/y, /tmp/torchinductor_ada on adas-rig: /dev/kfd, an adapter"
    assert anonymous(text) == f"{shown}, ~/y, /tmp/torchinductor_USER on HOST: /dev/kfd, an adapter"
