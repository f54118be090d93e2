"""GGUF files that Ollama's own converter writes. OLLAMA names its program."""

import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.servers import free_port


@contextmanager
def converter(home):
    """Yields a function from a checkpoint's folder to its file. Ollama converts in a server, which is ours alone."""
    if "OLLAMA" not in os.environ:
        pytest.skip("set OLLAMA")
    program = os.environ["OLLAMA"]
    env = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_NO_CLOUD": "1"}

    def run(*words, **options):
        return subprocess.run([program, *words], env=env, capture_output=True, text=True, timeout=300, **options)

    def convert(checkpoint):
        (checkpoint / "Modelfile").write_text("FROM .\n")
        done = run("create", "model", cwd=checkpoint)
        if "unsupported architecture" in done.stderr:
            pytest.skip("this Ollama is older than the model")
        assert done.returncode == 0, done.stderr[-2000:]
        lines = run("show", "--modelfile", "model").stdout.splitlines()
        return next(line.removeprefix("FROM ") for line in lines if line.startswith("FROM "))

    with subprocess.Popen([program, "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while run("list").returncode:
                assert server.poll() is None
                time.sleep(0.2)
            yield convert
        finally:
            server.terminate()
