import json
import signal
import subprocess
import sys

import pytest

from benchmark.serving import __main__ as serving
from tests.support import ROOT

RESULTS = ROOT / "benchmark" / "results"


def tables(*flags):
    stored = [RESULTS / f"h100-{name}.json" for name in ("kernels", "serving")]
    return subprocess.check_output([sys.executable, "-m", "benchmark.report", *stored, *flags], cwd=ROOT, text=True)


def test_the_published_tables_come_from_the_stored_results():
    flags = ["--speculation", RESULTS / "h100-speculation.json", "--gguf", RESULTS / "h100-gguf.json"]
    assert tables(*flags) == (RESULTS / "README.md").read_text()


def test_another_rate_can_be_the_limit():
    assert "The limit is 1.50 TB/s" in tables("--terabytes-per-second", "1.5")


def test_a_client_that_cannot_start_is_refused_before_any_server_does(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.setattr(sys, "argv", ["serving", "--output", str(tmp_path / "serving.json")])
    with pytest.raises(SystemExit):
        serving.main()
    assert "Install the benchmark extra, or pass --no-client" in capsys.readouterr().err


def lose_the_server():
    raise RuntimeError("the server died")


def run_out_of_time():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    "fail, error, message", [(lose_the_server, RuntimeError, "the server died"), (run_out_of_time, SystemExit, "143")]
)
def test_an_server_that_fails_does_not_lose_those_before_it(tmp_path, monkeypatch, request, fail, error, message):
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, handler))

    def measure(arm, *_):
        if arm != "stock":
            fail()
        return {"batches": []}

    monkeypatch.setattr(serving, "measure", measure)
    monkeypatch.setattr(sys, "argv", ["serving", "--no-client", "--output", str(tmp_path / "serving.json")])
    with pytest.raises(error, match=message):
        serving.main()
    assert json.loads((tmp_path / "serving.json").read_text())["results"] == {"stock": {"batches": []}}


def test_one_odd_pass_of_the_client_is_kept_but_does_not_move_its_figures(tmp_path, monkeypatch):
    values = {"fixed": [900, 10, 11], "mixed": [22, 20, 1]}
    passes = {lengths: [dict.fromkeys(serving.METRICS, value) for value in values[lengths]] for lengths in values}
    waiting = {lengths: iter(runs) for lengths, runs in passes.items()}
    monkeypatch.setattr(serving, "run_client", lambda url, model, lengths: next(waiting[lengths]))
    assert serving.time_client("unused", tmp_path, 3) == {
        "client": {"fixed": dict.fromkeys(serving.METRICS, 11), "mixed": dict.fromkeys(serving.METRICS, 20)},
        "client_passes": passes,
    }
