#!/usr/bin/env bash
# Install what is needed, then run every check. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
# onnxruntime has no build for a newer Python.
enter ".venv-$oldest" "$oldest" "$oldest"
install_quickly --editable ".[dev]"
ruff check .
ruff format --check .
mypy
lint-imports
# Tiny models gain more from processes than from threads.
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
