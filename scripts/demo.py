"""Serves a small model through the plugin, and prints an answer and the routes that ran."""

import subprocess
import sys
import tempfile
from pathlib import Path

import requests
import torch

from sglang_amd_layers.server.launch import ServerFailed, launch_command, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"

flags = [] if torch.cuda.is_available() else ["--device", "cpu", "--dtype", "float32"]
log = Path(tempfile.mkdtemp(prefix="sglang-amd-demo-"), "server.log")
print(f"Starting {MODEL}, which takes about a minute. Log: {log}", flush=True)
try:
    with running(launch_command(MODEL, flags), log) as url:
        chat = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 32}
        reply = requests.post(f"{url}/v1/chat/completions", json=chat, timeout=300).json()
        print(f"\n> {QUESTION}\n{reply['choices'][0]['message']['content']}\n", flush=True)
        subprocess.run(
            [sys.executable, "-m", "sglang_amd_layers.cli", "routes", "--port", url.rpartition(":")[2]], check=True
        )
except ServerFailed as error:
    sys.exit(str(error))
