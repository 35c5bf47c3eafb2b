#!/usr/bin/env bash
# Install the serving runtimes, run converted models in each, and print how far their outputs are
# from ours. It needs micromamba for llama.cpp, and 15 GB of disk.
#
#     bash scripts/runtimes.sh FOLDER [llama.cpp] [ctranslate2] [onnx] [vllm]
#
# FOLDER keeps the environments and the models, so a second run is quick.
set -euo pipefail
work=$(mkdir -p "${1:?Give a folder to work in.}" && cd "$1" && pwd)
shift
source "$(dirname "$0")/environment.sh"
routes=("$@")
((${#routes[@]})) || routes=(llama.cpp ctranslate2 onnx vllm)

for route in "${routes[@]}"; do
  [[ -e $work/$route/installed ]] && continue
  case $route in
    llama.cpp) micromamba create --yes --quiet --prefix "$work/$route" --channel conda-forge 'llama.cpp=*=cpu*' ;;
    ctranslate2) mkdir -p "$work/$route" ;;
    # Each pins its own transformers or torch, and optimum fails on Python 3.14.
    onnx) (enter "$work/$route" 3.13 3.13 && install 'optimum-onnx[onnxruntime]') ;;
    vllm) (enter "$work/$route" "$oldest" "$oldest" && install vllm && install --no-deps --editable .) ;;
    *) fail "There is no route $route. They are llama.cpp, ctranslate2, onnx and vllm." ;;
  esac
  touch "$work/$route/installed"
done
enter "$work/ours" "$oldest" "$oldest"
install --editable ".[ctranslate2,gguf]"
python scripts/runtimes.py "$work" "${routes[@]}"
