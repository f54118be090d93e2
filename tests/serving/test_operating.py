"""A server as an operator runs one: with a key, with metrics, and from a recipe for an older SGLang."""

import json
import select
import socket
import sys
import time
from dataclasses import replace

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from sglang_amd_layers.server.launch import launch_command
from sglang_amd_layers.settings import API_KEY, CACHE
from tests import checkpoints
from tests.servers import NO_INTERPRETER, ON_THE_CPU, PROBLEMS, cli, in_process, serve
from tests.serving.bad_requests import IDS, REFUSED, SHORT, embeddings_among_text
from tests.support import doubled

pytestmark = ON_THE_CPU
KEY, ADMIN_KEY = "sk-not-for-print", "sk-nor-this-one"
NO_KEYS = {API_KEY: ""}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def typing(keys, command):
    """Through a shell, since the helper that starts servers would itself take them off the command line."""
    return ["sh", "-c", f'exec "$@" {keys}', "sh", *command]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    model = checkpoints.seeded(folder / "model")
    env = doubled("strict", REHEARSE_ROUTES_ONLY="gfx942", **NO_INTERPRETER, **{CACHE: str(folder)})
    assert cli("doctor", "--model", model, env=env | {"AITER_DOUBLE_FAULT": "rmsnorm:wrong"}).returncode == 0
    flags = "--enable-metrics", "--extra-metric-labels", '{"op": "x"}', "--disable-cuda-graph"
    flags += "--disable-radix-cache", "--chunked-prefill-size", "64"
    keys = f"--api-key {KEY} --admin-api={ADMIN_KEY}"
    command = typing(keys, [sys.executable, "-m", "sglang_amd_layers.cli", "serve", model, *flags])
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env |= {"http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": "elsewhere"}
        with serve(model, log=folder / "log", env=env | {"PLANTED_FAULT": "unplanned head"}, command=command) as server:
            server.flags, server.proxy = ("--port", server.url.rpartition(":")[2]), proxy
            yield server


def command_lines():
    children = (child.as_dict(["cmdline"], ad_value=[]) for child in psutil.Process().children(recursive=True))
    return [" ".join(child["cmdline"]) for child in children]


def status(server, path, key=None):
    return requests.post(server.url + path, json=IDS, headers=key and bearer(key), timeout=60).status_code


def test_serve_says_what_it_rewrote_and_prints_no_key(server):
    log = server.log.read_text()
    assert "--disable-cuda-graph became --disable-decode-cuda-graph --disable-prefill-cuda-graph." in log
    assert "--api-key '***'" in log and KEY not in log and ADMIN_KEY not in log


def test_the_keys_lock_the_server_and_show_nowhere(server):
    assert [status(server, "/generate", key) for key in (None, ADMIN_KEY, KEY)] == [401, 401, 200]
    assert [status(server, "/freeze_gc", key) for key in (KEY, ADMIN_KEY)] == [401, 200]
    info = requests.get(f"{server.url}/server_info", headers=bearer(KEY), timeout=60).text
    shown = "\n".join([*command_lines(), info])
    assert "sglang.launch_server" in shown and "internal_states" in shown
    assert KEY not in shown and ADMIN_KEY not in shown


def test_the_server_does_not_send_its_key_through_a_proxy(server):
    assert not select.select([server.proxy], [], [], 0)[0]


@pytest.mark.full
def test_the_variable_locks_sglangs_launcher_and_its_own_flag_is_hidden(tmp_path):
    command = typing(f"--admin-api-key {ADMIN_KEY}", launch_command(checkpoints.seeded(tmp_path / "model"), []))
    env = NO_INTERPRETER | {API_KEY: f"{KEY}\r\n"}
    with serve(None, log=tmp_path / "log", env=env, command=command) as server:
        assert [status(server, "/generate", key) for key in (None, KEY)] == [401, 200]
        assert status(server, "/freeze_gc", ADMIN_KEY) == 200
        shown = "\n".join([*command_lines(), server.log.read_text()])
    assert "--admin-api-key '***'" in shown and KEY not in shown and ADMIN_KEY not in shown


def test_a_bad_request_gets_400_and_the_server_lives(server):
    for path, body, told in REFUSED:
        headers = bearer(KEY) | {"Content-Type": "application/json"}
        response = requests.post(server.url + path, json.dumps(body), headers=headers, timeout=60)
        assert response.status_code == 400 and told in response.text, (path, str(body)[:200], response.text)
    assert status(server, "/generate", KEY) == 200


def test_what_lies_just_inside_is_answered(server):
    sampling = SHORT | {"stop_token_ids": [319], "ignore_eos": True, "max_new_tokens": 2.0}
    body = {"instances": [{"input_ids": [0, 319]}], "parameters": {"sampling_params": sampling}}
    assert len(server.post("/vertex_generate", bearer(KEY), **body).json()["predictions"][0]["output_ids"]) == 2


def test_embeddings_and_text_can_be_sent_together(server):
    alone, among_text = embeddings_among_text(server, bearer(KEY))
    assert among_text == [alone] * 4


@pytest.mark.parametrize("command", [["routes"], ["gsm8k", "--data-path", PROBLEMS]], ids=lambda words: words[0])
@pytest.mark.parametrize(
    "env, told",
    [
        ({}, "needs a key. Pass"),
        ({"OPENAI_API_KEY": KEY, "API_KEY": KEY}, "needs a key. Pass"),
        ({API_KEY: "sk-wrong"}, "in SGLANG_API_KEY"),
    ],
)
def test_without_the_key_a_command_says_so(server, command, env, told):
    result = in_process(*command, *server.flags, **NO_KEYS | env)
    assert result.exit_code == 2 and "this server needs a key" in result.stderr and told in result.stderr
    assert result.output.count("\n") == 1 and "sk-wrong" not in result.output


@pytest.mark.parametrize(
    "flags, env",
    [
        (["--api-key", KEY], {"SGLANG_API_KEY": "wrong"}),
        ([], {"SGLANG_API_KEY": f"\ufeff{KEY}\r\n", "OPENAI_API_KEY": "wrong"}),
        ([], {"SGLANG_API_KEY": f"Bearer {KEY}"}),
    ],
)
def test_routes_takes_the_key(server, flags, env):
    result = in_process("routes", *server.flags, *flags, **NO_KEYS | env)
    assert result.exit_code == 0 and "rms_norm" in result.stdout and KEY not in result.output


def test_gsm8k_takes_the_key_and_stores_none(server, tmp_path):
    short = "--data-path", PROBLEMS, "--num-shots", 0, "--num-questions", 2, "--max-new-tokens", 2
    result = in_process("gsm8k", *server.flags, *short, "--api-key", KEY, "--records", tmp_path / "records", "--json")
    assert result.exit_code == 0 and json.loads(result.stdout)["errors"] == 0
    assert KEY not in result.output + (tmp_path / "records").read_text()


def metric(server, name):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=60).text)
    samples = [one for family in families for one in family.samples if one.name == f"sglang:amd_layers_{name}"]
    assert all(one.labels["tp_rank"] == "0" for one in samples)
    return {(one.labels["op"], one.labels.get("route")): one.value for one in samples}


def test_the_metrics_follow_the_routes(server):
    before = metric(server, "calls_total")
    server.post("/generate", bearer(KEY), text="Hello", sampling_params={"max_new_tokens": 2})
    for _ in range(600):
        (rank,) = replace(server, key=KEY).ranks()
        calls = {(route["op"], route["route"]): route["calls"] for route in rank["routes"]}
        if metric(server, "calls_total") == calls:
            break
        time.sleep(0.2)
    assert metric(server, "calls_total") == calls != before
    assert metric(server, "barred") == {("rms_norm", "aiter"): 1}
    fallbacks = metric(server, "fallbacks_total")
    assert fallbacks.pop(("lm_head", None)) == calls["lm_head", "aiter"] and set(fallbacks.values()) == {0}
