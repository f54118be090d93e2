#!/usr/bin/env bash
# Validates Qwen3-8B on all of GSM8K. MODEL names another copy of it; arguments go to `sglang-amd validate` and SGLang.
# The floor is the published 0.902 (MI325X), less its sampling error. We have not reproduced that score.
set -euo pipefail
PATH="$PATH:$(dirname "$0")/../.venv/bin"
exec sglang-amd validate "${MODEL:-Qwen/Qwen3-8B}" --dtype bfloat16 \
    --num-questions 1319 --parallel 1319 --num-shots 5 --min-accuracy 0.886 "$@"
