"""Our commands on a GGUF file, on disk and on a Hub that a small server stands for."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from benchmark.common import QWEN3_5_27B, QWEN3_8B, QWEN3_MOE
from benchmark.random_gguf import write_random_gguf
from tests.gguf_models import random_gguf, with_metadata
from tests.preflight.test_verdict import explain
from tests.servers import NO_INTERPRETER, ON_THE_CPU, PROBLEMS, cli, serve

REPO, COMMIT = "owner/tiny-GGUF", "0" * 40


def header_only(path, shapes, monkeypatch):
    """A file of the real size, whose tensors are a hole."""
    monkeypatch.setattr("benchmark.random_gguf._values", lambda *tensor: None)

    def skip(writer, values):
        (file,), (tensors,) = writer.fout, writer.tensors
        file.truncate(file.seek(-file.tell() % 32 + tensors.pop(next(iter(tensors))).nbytes, 1))

    monkeypatch.setattr("gguf.GGUFWriter.write_tensor_data", skip)
    return write_random_gguf(path, json.loads((shapes / "config.json").read_text()))


@pytest.mark.usefixtures("forked_describer")
@pytest.mark.parametrize(
    "shapes", [QWEN3_5_27B, *(pytest.param(one, marks=pytest.mark.full) for one in (QWEN3_8B, QWEN3_MOE))]
)
def test_the_weights_take_what_the_file_does(tmp_path, monkeypatch, shapes):
    path = header_only(tmp_path / "model.gguf", shapes, monkeypatch)
    answer = explain(path, "RX 7900 XTX")
    verdict, formats = answer["verdict"], {site["facts"].get("format") for site in answer["sites"]}
    assert verdict["starts"] and verdict["fits"] and {"q4_k 1x256 float16", "q6_k 1x256 float16"} <= formats
    assert verdict["weights_gib"] == pytest.approx(path.stat().st_size / 2**30, rel=0.015)
    assert ("its MTP layer would draft" in " ".join(verdict["why"])) == (shapes == QWEN3_5_27B)


@ON_THE_CPU
@pytest.mark.full
def test_doctor_checks_a_files_own_types(tmp_path):
    result = cli("doctor", "--model", random_gguf(tmp_path / "model.gguf", "qwen3_moe"), "--dtype", "float16", "--json")
    assert result.returncode == 0, result.stderr
    passed = {
        one["op"]
        for one in json.loads(result.stdout)["routes"]
        if (one["library"], one["status"]) == ("triton", "passed")
    }
    assert {"int_linear", "experts", "packed_embedding"} <= passed


@ON_THE_CPU
@pytest.mark.full
def test_validate_holds_a_file_to_its_own_weights(tmp_path):
    short = "--data-path", PROBLEMS, "--max-new-tokens", 4, "--margin", 50, "--output", tmp_path / "out"
    result = cli("validate", random_gguf(tmp_path / "model.gguf"), *short, env=NO_INTERPRETER)
    assert result.returncode == 0 and "From transformers" in result.stdout, result.stderr


@pytest.fixture
def hub(tmp_path):
    """Its `sent` has the bytes of each file that it has sent."""
    (folder := tmp_path / "repo").mkdir()
    random_gguf(folder / "tiny-Q4_K_M.gguf", split_max_tensors=20)
    padded = {"general.description": "a header that takes several reads " * 2**18}
    content = with_metadata(random_gguf(tmp_path / "a.gguf"), tmp_path / "b.gguf", padded).read_bytes()
    at = content.index(b"blk.0.ffn_up.weight") + 39
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files |= {"tiny-IQ2_XXS.gguf": content[:at] + b"\x10" + content[at + 1 :], "tiny-Q8_0.gguf": content + bytes(2**26)}
    sent = dict.fromkeys(files, 0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, headers = self.path.rpartition("/")[2], {}
            if self.path.startswith(f"/api/models/{REPO}"):
                siblings = [{"rfilename": name, "size": len(one)} for name, one in files.items()]
                body = json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode()
            elif name in files:
                body, headers = files[name], {"ETag": hashlib.sha256(files[name]).hexdigest(), "X-Repo-Commit": COMMIT}
            else:
                return self.send_error(404)
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                body = body[int(part[1]) : int(part[2]) + 1]
            self.send_response(206 if part else 200)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                sent[name] = sent.get(name, 0) + len(body)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        yield SimpleNamespace(env=env | {"HF_HUB_OFFLINE": "0", "no_proxy": "*"}, files=files, sent=sent)
        server.shutdown()


@pytest.mark.full
def test_the_verdict_on_a_repository_downloads_no_weights(hub):
    def verdict(tag):
        result = cli("explain", "--model", f"{REPO}:{tag}", "--arch", "gfx1100", "--json", env=hub.env)
        return json.loads(result.stdout)["verdict"]

    assert verdict("q8_0")["starts"] and 0 < hub.sent["tiny-Q8_0.gguf"] < len(hub.files["tiny-Q8_0.gguf"]) / 2
    assert f"in IQ2_XXS, which no kernel here reads. Use {REPO}:Q4_K_M" in verdict("IQ2_XXS")["why"][0]
    assert "Choose from: IQ2_XXS, Q4_K_M, Q8_0." in verdict("Q5_K_M")["why"][0]


@ON_THE_CPU
@pytest.mark.full
def test_a_repository_is_downloaded_and_then_serves_offline(hub, tmp_path):
    texts = []
    for model, env in ((REPO, hub.env), (f"{REPO}:Q4_K_M", hub.env | {"HF_HUB_OFFLINE": "1"})):
        with serve(model, "--skip-server-warmup", log=tmp_path / "server.log", env=env | NO_INTERPRETER) as server:
            reply = server.post("/v1/completions", model=model, prompt="the", max_tokens=4, temperature=0)
            texts.append(reply.json()["choices"][0]["text"])
    assert texts[0] == texts[1] != "" and hub.sent["tiny-Q8_0.gguf"] == 0
