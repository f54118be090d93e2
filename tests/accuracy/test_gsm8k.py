"""The GSM8K command against a fake HTTP server on loopback, which can be made slow or faulty."""

import asyncio
import collections
import json
import re
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from aiohttp import web

from sglang_amd_layers.server import client
from tests.released.stored import FORMAT1, assert_keeps_the_format, released
from tests.servers import PROBLEMS, cli, free_port, in_process
from tests.support import ROOT

QUESTIONS = 1319


class FakeServer:
    """Question n's answer is n. It gets every tenth one wrong, gives no number to every hundredth, and cuts 7 short."""

    def __init__(self):
        self.asked, self.bodies = collections.Counter(), {}
        self.before_answering, self.keys = None, []
        self.info = {"/model_info": {"model_path": "model"}}

    async def tell(self, request):
        return web.json_response(self.info[request.path]) if request.path in self.info else web.Response(status=500)

    async def generate(self, request):
        body = await request.json()
        self.keys.append(request.headers.get("Authorization"))
        n = int(re.findall(r"What is (\d+)", body["text"])[-1])
        self.asked[n] += 1
        self.bodies[n] = body
        if self.before_answering and (refusal := await self.before_answering(n)) is not None:
            return refusal
        text = "Who knows." if n % 100 == 99 else f"#### {n + (n % 10 == 9)}"
        return web.json_response(
            {
                "text": text,
                "meta_info": {"completion_tokens": 3, "finish_reason": {"type": "length" if n == 7 else "stop"}},
            }
        )


@pytest.fixture
def server(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    fake, loop, port = FakeServer(), asyncio.new_event_loop(), free_port()
    app = web.Application()
    app.router.add_post("/generate", fake.generate)
    app.router.add_get("/{what}_info", fake.tell)
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    data = tmp_path / "data.jsonl"
    data.write_text(
        "".join(json.dumps({"question": f"What is {n}?", "answer": f"#### {n}"}) + "\n" for n in range(QUESTIONS))
    )
    fake.flags = ["--port", str(port), "--data-path", str(data)]
    yield fake
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


def scored(server, *flags):
    result = cli("gsm8k", *server.flags, "--json", *flags)
    return result.returncode, json.loads(result.stdout)


def test_1319_requests_at_once_with_none_lost(server):
    all_arrived = asyncio.Event()

    async def wait_for_the_rest(n):
        if len(server.asked) == QUESTIONS:
            all_arrived.set()
        await all_arrived.wait()

    def usual_limit_on_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    server.before_answering = wait_for_the_rest
    command = [
        sys.executable,
        ROOT / "benchmark/gsm8k/bench_sglang.py",
        *server.flags,
        "--num-questions",
        "1319",
        "--parallel",
        "1319",
        "--num-shots",
        "5",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1500, preexec_fn=usual_limit_on_files)
    assert result.returncode == 0 and server.asked == dict.fromkeys(range(QUESTIONS), 1)
    assert re.match(
        r"Accuracy: 0.901\nInvalid: 0.010\nLatency: \d+\.\d{3} s\nOutput throughput: \d+\.\d{3} token/s\n",
        result.stdout,
    )


def test_the_classic_prompt_and_the_counts(server):
    code, score = scored(server, "--num-shots", 2, "--num-questions", 100)
    shots = "Question: What is 0?\nAnswer: #### 0\n\nQuestion: What is 1?\nAnswer: #### 1\n\n"
    assert server.bodies[9] == {
        "text": shots + "Question: What is 9?\nAnswer:",
        "sampling_params": {
            "temperature": 0,
            "max_new_tokens": 512,
            "stop": ["Question", "Assistant:", "<|separator|>"],
        },
    }
    assert (code, score["accuracy"], score["strict_accuracy"]) == (0, 0.9, 88 / 98)
    assert (score["invalid"], score["truncated"], score["errors"]) == (0.01, 1, 0)


@pytest.mark.parametrize("floor, code", [(0.9, 0), (0.901, 1)])
def test_the_floor_sets_the_exit_code(server, floor, code):
    assert scored(server, "--num-questions", 100, "--min-accuracy", floor)[0] == code


def test_failures_are_retried_counted_apart_and_never_pass(server):
    async def misbehave(n):
        if n == 3:
            return web.Response(text="<html>")
        if n == 4 or (n == 5 and server.asked[n] == 1):
            return web.Response(status=503)
        return web.Response(status=400, text="too long") if n == 6 else None

    server.before_answering = misbehave
    code, score = scored(server, "--num-questions", 20, "--min-accuracy", 0)
    assert (code, score["errors"], score["invalid"]) == (2, 3, 0)
    assert [server.asked[n] for n in (3, 4, 5, 6)] == [3, 3, 2, 1]
    server.before_answering = None
    code, score = scored(server, "--num-questions", 20, "--resume")
    assert (code, score["errors"], score["accuracy"], server.asked[0]) == (0, 0, 0.9, 1)


def test_no_other_services_key_is_sent(server, tmp_path):
    (tmp_path / "netrc").write_text("default login me password sk-of-netrc")
    others = {"OPENAI_API_KEY": "sk-1", "API_KEY": "sk-2", "SGLANG_API_KEY": "", "NETRC": str(tmp_path / "netrc")}
    assert in_process("gsm8k", *server.flags, "--num-questions", 1, **others).exit_code == 0
    assert server.keys == [None]


def test_the_key_follows_no_redirect_and_takes_no_proxy(server):
    async def redirect(n):
        # The same listener, under a name that makes it another host.
        elsewhere = {"Location": f"http://localhost:{server.flags[1]}/generate"}
        return web.Response(status=307, headers=elsewhere) if server.asked[n] == 1 else None

    server.before_answering = redirect
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = {"SGLANG_API_KEY": "sk-1", "http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": ""}
        assert cli("gsm8k", *server.flags, "--num-questions", 1, env=env).returncode == 0
    assert server.keys == ["Bearer sk-1", None]


def test_a_key_that_was_typed_is_gone_from_the_command_line(server):
    shown = []

    async def look(n):
        shown.extend(" ".join(child.cmdline()) for child in psutil.Process().children())

    server.before_answering = look
    assert scored(server, "--num-questions", 1, "--api-key", "sk-typed")[0] == 0
    assert "--api-key '***'" in "".join(shown) and "sk-typed" not in "".join(shown)
    assert server.keys == ["Bearer sk-typed"]


def test_records_that_nest_too_deep_are_refused_or_asked_again(server, tmp_path):
    records, deep = tmp_path / "records", "[" * 100_000 + "]" * 100_000
    words = "gsm8k", *server.flags, "--records", records, "--resume", "--num-questions"
    assert in_process(*words, 1).exit_code == 0
    records.write_text(f'{records.read_text()}{{"index": 1, "more": {deep}}}\n')
    assert in_process(*words, 2).exit_code == 0 and server.asked == {0: 1, 1: 1}
    records.write_text(deep)
    result = in_process(*words, 2)
    assert result.exit_code == 2 and re.fullmatch("error: .*holds no GSM8K records.*", result.stderr.splitlines()[-1])


def test_a_key_that_a_proxy_quotes_or_then_refuses_is_not_recorded(server, tmp_path):
    async def refuse(n):
        return web.Response(status=(400, 401)[n], text="Authorization: Bearer sk-quoted")

    server.before_answering = refuse
    code, _ = scored(server, "--num-questions", 2, "--api-key", "sk-quoted", "--records", tmp_path / "records")
    stored = (tmp_path / "records").read_text()
    assert code == 2 and "Bearer ***" in stored and "this server needs a key" in stored and "sk-quoted" not in stored


def test_a_request_that_is_never_answered_times_out(server):
    server.before_answering = lambda n: asyncio.sleep(3600)
    code, score = scored(server, "--num-questions", 1, "--timeout", 1)
    assert (code, score["first_error"]) == (2, "timed out")


def test_it_waits_as_long_as_a_busy_server_asks(server):
    times = []

    async def busy(n):
        times.append(time.monotonic())
        return web.Response(status=429, headers={"Retry-After": "3"}) if times[-1] < times[0] + 2.9 else None

    server.before_answering = busy
    assert scored(server, "--num-questions", 1)[1]["errors"] == 0 and len(times) == 2


def test_but_not_for_a_day(server, monkeypatch):
    async def busy(n):
        return web.Response(status=429, headers={"Retry-After": "86400"})

    server.before_answering = busy
    monkeypatch.setattr(client, "_LONGEST_WAIT", 0.1)
    assert "HTTP 429" in in_process("gsm8k", *server.flags, "--num-questions", 1).stdout


@pytest.mark.parametrize(
    "body",
    [b'{"text": "1", "meta_info": {"completion_tokens": null}}', rb'{"text": "\ud800"}', b'{"text": null}', b"[]"],
)
def test_a_reply_that_cannot_be_stored_is_a_failed_request(server, body):
    async def odd(n):
        return web.Response(body=body, content_type="application/json")

    server.before_answering = odd
    result = cli("gsm8k", *server.flags, "--num-questions", 1)
    assert result.returncode == 2 and "Failed requests: 1" in result.stdout and "Traceback" not in result.stderr


def test_a_full_disk_gets_one_line(server):
    result = cli("gsm8k", *server.flags, "--records", "/dev/full")
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert re.fullmatch("error: .*No space left.*", result.stderr.splitlines()[-1])


WITH_THE_PLUGIN = {"internal_states": [{"amd_layers": {"ranks": [{"hooks": ["norm"]}]}}]}


@pytest.mark.parametrize(
    "first, second, refusal",
    [
        ({}, {}, "names no model"),
        ({"/server_info": {"dtype": "auto"}}, {"/server_info": {"dtype": "auto"} | WITH_THE_PLUGIN}, "another plugin"),
        ({"/server_info": {"dtype": "auto"}}, {"/server_info": {"dtype": "half"}}, "another dtype"),
    ],
)
def test_a_run_is_not_resumed_on_what_may_be_another_server(server, tmp_path, first, second, refusal):
    flags, model = ["--num-questions", 10, "--records", tmp_path / "records.jsonl"], server.info if first else {}
    server.info = model | first
    scored(server, *flags)
    server.info = model | second
    result = cli("gsm8k", *server.flags, *flags, "--resume", "--min-accuracy", 0.5)
    assert result.returncode == 2 and refusal in result.stderr


def test_a_reply_that_the_word_question_cuts_short_is_counted_and_can_be_let_finish(server):
    async def reason(n):
        said = f"<think>The Question asks for it.</think> #### {n}" if n == 8 else f"#### {n}"
        stop = server.bodies[n]["sampling_params"]["stop"][0]
        finish = {"type": "stop", "matched": stop}
        return web.json_response(
            {"text": f"{said}\n\nQuestion:".split(stop)[0], "meta_info": {"finish_reason": finish}}
        )

    server.before_answering = reason
    result = cli("gsm8k", *server.flags, "--num-questions", 10, "--json")
    score = json.loads(result.stdout)
    assert (score["accuracy"], score["cut"]) == (0.9, 1) and "--stop-at-new-question" in result.stderr
    _, score = scored(server, "--num-questions", 10, "--stop-at-new-question")
    assert (score["accuracy"], score["cut"]) == (1, 0)


def test_a_run_that_is_killed_and_resumed_gives_the_same_score(server, tmp_path):
    async def stall(n):
        await asyncio.sleep(3600 * (n >= 500))

    flags, records = ["--num-questions", "1319"], tmp_path / "records.jsonl"
    server.before_answering = stall
    with subprocess.Popen(
        [sys.executable, "-m", "sglang_amd_layers.cli", "gsm8k", *server.flags, *flags, "--records", records]
    ) as process:
        while not records.exists() or records.read_bytes().count(b"\n") <= 500:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    records.write_bytes(records.read_bytes()[:-9])
    server.before_answering = None
    assert "Pass --resume" in cli("gsm8k", *server.flags, "--records", records).stderr
    assert "another num_shots" in cli("gsm8k", *server.flags, "--records", records, "--resume", "--num-shots", 1).stderr
    server.asked.clear()
    _, resumed = scored(server, *flags, "--records", records, "--resume")
    assert len(server.asked) == QUESTIONS - 499
    _, whole = scored(server, *flags)
    assert all(
        resumed[name] == whole[name] for name in ("accuracy", "strict_accuracy", "invalid", "truncated", "errors")
    )


def test_released_records_resume_to_the_released_score(server, tmp_path):
    records = shutil.copy(FORMAT1 / "records.jsonl", tmp_path)
    protocol = "--data-path", PROBLEMS, "--num-shots", 2, "--num-questions", 8, "--max-new-tokens", 8
    _, score = scored(server, *protocol, "--records", records, "--resume")
    assert_keeps_the_format("gsm8k", score)
    varying = ("latency", "output_throughput", "records")
    assert not server.asked and all(
        score[key] == value for key, value in released("gsm8k").items() if key not in varying
    )


def test_a_dead_server_gets_one_line(server):
    result = cli("gsm8k", *server.flags, "--port", free_port())
    assert result.returncode == 2 and re.fullmatch(r"error: No server answers at .*\n", result.stderr)
