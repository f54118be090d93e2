#!/usr/bin/env bash
# Serves Qwen3-8B on port 9000. MODEL names another copy of it; arguments go to `sglang-amd serve` and SGLang.
set -euo pipefail
PATH="$PATH:$(dirname "$0")/../.venv/bin"
exec sglang-amd serve "${MODEL:-Qwen/Qwen3-8B}" --port 9000 --dtype bfloat16 "$@"
