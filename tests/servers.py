"""Real SGLang servers for tests, on the CPU or on a simulated GPU."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests
import torch
from huggingface_hub import snapshot_download
from typer.testing import CliRunner

from sglang_amd_layers.accuracy.validation import parity
from sglang_amd_layers.accuracy.validation.reference import reference_traces
from sglang_amd_layers.cli.main import app
from sglang_amd_layers.errors import UserError
from sglang_amd_layers.server.client import Client, rank_reports
from sglang_amd_layers.server.launch import launch_command, reserved_port, running
from tests.support import DEVICE, ROOT, doubled

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEMS = ROOT / "tests" / "accuracy" / "problems.jsonl"
ON_THE_CPU = pytest.mark.skipif(DEVICE != "cpu", reason="runs on the CPU, which needs a machine with no GPU")
NO_INTERPRETER = {"TRITON_INTERPRET": "0"}


def smollm_folder():
    return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def simulated_gpu(arch, aiter=None, **variables):
    return doubled(aiter, REHEARSE_ARCH=arch, **NO_INTERPRETER | {"REHEARSE_MEMORY_GIB": "8"} | variables)


def unrepaired(hook, model, *flags):
    """The command and the variables of a server that lacks this one hook."""
    command = ["tests.unrepaired" if word == "sglang.launch_server" else word for word in launch_command(model, flags)]
    return command, {"UNREPAIRED": hook, "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT}"}


def cli(*words, env=None, timeout=1500, **options):
    command = [sys.executable, "-m", "sglang_amd_layers.cli", *map(str, words)]
    return subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout, **options
    )


def in_process(*words, **env):
    """Like `cli`, without the seconds that starting Python takes."""
    return CliRunner().invoke(app, list(map(str, words)), env=env, catch_exceptions=False)


def free_port():
    with reserved_port() as port:
        return port


def token_prompts(*lengths, vocabulary=256):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


@dataclass
class Server:
    url: str
    log: Path
    key: str | None = None

    @property
    def client(self):
        return Client(self.url, self.key)

    def post(self, path, headers=None, **body):
        response = requests.post(self.url + path, json=body, headers=headers, timeout=600)
        assert response.ok, response.text
        return response

    def ranks(self):
        return rank_reports(self.client.get("/server_info"))

    def routes(self, rank=0):
        """op -> the routes that have run"""
        used = {}
        for route in self.ranks()[rank]["routes"]:
            used.setdefault(route["op"], set()).add(route["route"])
        return used

    def error(self, reference, prompts, new_tokens=12):
        """The drift of this server's log-probabilities from those of transformers."""
        traces = parity.collect(self.client, prompts, new_tokens)
        drift = parity.drift(traces, reference_traces(reference, traces))
        print(f"{self.log.stem}: {drift}")
        return drift


@contextmanager
def serve(model, *flags, log, env=None, command=None):
    with running(command or launch_command(model, flags), log, env, startup_timeout=600) as url:
        try:
            yield Server(url, log)
        except requests.ConnectionError as error:
            raise UserError("The server stopped answering") from error
