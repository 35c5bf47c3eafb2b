"""Seconds and peak memory of `convert` on random models, as tokens and layers grow.

python scripts/scaling.py [base] [tokens] [layers] [large]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmark import apart, measure, table

_VOCABULARY = 2000


class Case(NamedTuple):
    features: int
    layers: int
    options: dict[str, Any]


CASES = {
    "base": Case(256, 2, {"tokens": 40_000}),
    "tokens": Case(256, 2, {"tokens": 400_000}),
    "layers": Case(256, 20, {"tokens": 40_000}),
    # 1.31 billion parameters, or 5.2 GB. So few tokens try the memory, and not the quality.
    "large": Case(1024, 104, {"tokens": 1024, "held_out_tokens": 256, "memory": "4GB"}),
}


def build(case: Case, folder: Path) -> dict[str, Any]:
    """Write a GPT-NeoX and random words for it, and return the options that convert it."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    config = transformers.GPTNeoXConfig(
        vocab_size=_VOCABULARY,
        hidden_size=case.features,
        intermediate_size=4 * case.features,
        num_hidden_layers=case.layers,
        num_attention_heads=4,
        max_position_embeddings=256,
    )
    transformers.GPTNeoXForCausalLM(config).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({str(index): index for index in range(_VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "model")
    rows = torch.randint(_VOCABULARY, (case.options["tokens"] // 50 + 200, 100)).tolist()
    data = folder / "data.jsonl"
    data.write_text("".join(f'{{"text": "{" ".join(map(str, row))}"}}\n' for row in rows))
    return {"model": folder / "model", "out": folder / "out", "data": data, **case.options}


def run(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        given = apart(build, CASES[name], Path(folder))
        return apart(measure, "ffn_surgery", given, {"data": None}) | {"run": name}


if __name__ == "__main__":
    print(table([run(name) for name in sys.argv[1:] or CASES]))
