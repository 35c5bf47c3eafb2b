#!/usr/bin/env bash
# The GPU tests and the GPU benchmark, in the active environment. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python -m pytest -m gpu tests/test_gpu.py
python scripts/gpu_benchmark.py "$@"
