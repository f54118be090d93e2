#!/usr/bin/env bash
# Sets up, lints and tests. --full adds the slow tests; any other argument goes to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
mypy
lint-imports
# Each file stays with one worker, so that its tests share their servers. conftest.py orders the files.
pytest --numprocesses "${JOBS:-2}" --dist loadfile --no-loadscope-reorder "$@"
