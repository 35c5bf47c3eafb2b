# Sourced by the other scripts: enter the checkout's .venv, creating it if need be.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -f .venv/bin/activate ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
# The release that the tests and figures use. A torch already in .venv is kept.
python -m pip show --quiet torch 2>/dev/null || python -m pip install --quiet torch==2.13.0
python -m pip install --quiet --editable ".[dev]"
