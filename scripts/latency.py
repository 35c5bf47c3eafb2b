"""How long a converted causal LM takes beside its original, in plain transformers.

python scripts/latency.py ORIGINAL CONVERTED
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

_ROUNDS = 15


@torch.no_grad()
def ratios(original: str, converted: str, prompt: int = 256, written: int = 16) -> dict[str, float]:
    """Medians over rounds, in which the two models take turns to go first."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    load = AutoModelForCausalLM.from_pretrained
    models = load(original).to(device), load(converted, trust_remote_code=True).to(device)
    ids = torch.arange(1, prompt + 1, device=device)[None]
    lengths = {"min_new_tokens": written, "max_new_tokens": written}
    jobs: dict[str, Callable[[Any], Any]] = {
        "prefill": lambda model: model(ids, logits_to_keep=1).logits[0, -1, 0].item(),
        "decoding": lambda model: model.generate(ids[:, :4], do_sample=False, **lengths).tolist(),
    }

    def ratio(job: Callable[[Any], Any], first: int) -> float:
        seconds = {}
        for index in (first, 1 - first):
            started = time.perf_counter()
            job(models[index])
            seconds[index] = time.perf_counter() - started
        return seconds[1] / seconds[0]

    return {
        name: statistics.median(ratio(job, turn % 2) for turn in range(_ROUNDS))
        for name, job in jobs.items()
    }


if __name__ == "__main__":
    for name, value in ratios(sys.argv[1], sys.argv[2]).items():
        print(f"{name}: {value:.3f} times the original's time")
