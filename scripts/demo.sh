#!/usr/bin/env bash
# Sets up, serves a small model through the plugin, prints an answer and the routes that ran, and stops.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python scripts/demo.py
