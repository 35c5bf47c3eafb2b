#!/usr/bin/env bash
# Install what is needed, then run every check. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
ruff check .
ruff format --check .
mypy
lint-imports
pytest "$@"
