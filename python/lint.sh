#!/usr/bin/env bash
# Lints and type-checks the Python code. Debian 12 has no ruff, so the tools come from conda-forge into .tools.
set -euo pipefail
cd "$(dirname "$0")"

if [ ! -x .tools/bin/mypy ]; then
  command -v micromamba >/dev/null || { echo "Install micromamba, which fetches ruff and mypy." >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$PWD/.tools" --channel conda-forge python=3.13 ruff=0.16 mypy=1.20 httpx pytest
fi
.tools/bin/ruff check --config pyproject.toml . ../bench/python_sdk.py
.tools/bin/ruff format --check --config pyproject.toml . ../bench/python_sdk.py
.tools/bin/mypy torpor tests/typed_use.py ../bench/python_sdk.py
