#!/usr/bin/env bash
# Install what is needed, convert distilgpt2, and let the result write some text.
set -euo pipefail
out=${1:-distilgpt2-swiglu}
[[ $out == /* ]] || out=$PWD/$out
source "$(dirname "$0")/environment.sh"
enter .venv "$oldest"
install --editable .
python -m ffn_surgery convert distilbert/distilgpt2 "$out" --config configs/quickstart.yaml
TRANSFORMERS_VERBOSITY=error python - "$out" <<'PYTHON'
import sys

from transformers import pipeline, set_seed

set_seed(0)
write = pipeline("text-generation", sys.argv[1], trust_remote_code=True)
# A model this small repeats itself unless it is told not to.
style = {"do_sample": True, "top_k": 20, "temperature": 0.7, "repetition_penalty": 1.2}
written = write("The history of the city begins", max_new_tokens=40, no_repeat_ngram_size=2, **style)
print("\n" + written[0]["generated_text"])
PYTHON
