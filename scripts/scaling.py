"""Seconds and peak memory of `convert` on random models, as tokens and layers grow.

python scripts/scaling.py [base] [tokens] [layers] [large]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmark import apart, measure, table


class Case(NamedTuple):
    features: int
    layers: int
    options: dict[str, Any]
    vocabulary: int = 2000
    positions: int = 256
    heads: int = 4
    dtype: str = "float32"


CASES = {
    "base": Case(256, 2, {"tokens": 40_000}),
    "tokens": Case(256, 2, {"tokens": 400_000}),
    "layers": Case(256, 20, {"tokens": 40_000}),
    # 1.31 billion parameters, or 5.2 GB. So few tokens try the memory, and not the quality.
    "large": Case(1024, 104, {"tokens": 1024, "held_out_tokens": 256, "memory": "4GB"}),
}


def word_tokenizer(size: int) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def build(case: Case, folder: Path) -> dict[str, Any]:
    """Write a GPT-NeoX and random words for it, and return the options that convert it."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.GPTNeoXConfig(
        vocab_size=case.vocabulary,
        hidden_size=case.features,
        intermediate_size=4 * case.features,
        num_hidden_layers=case.layers,
        num_attention_heads=case.heads,
        max_position_embeddings=case.positions,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=case.dtype)
    model.save_pretrained(folder / "model")
    word_tokenizer(case.vocabulary).save_pretrained(folder / "model")
    rows = torch.randint(case.vocabulary, (case.options["tokens"] // 50 + 200, 100)).tolist()
    data = folder / "data.csv"
    data.write_text("text\n" + "".join(f"w{' w'.join(map(str, row))}\n" for row in rows))
    return {"model": folder / "model", "out": folder / "out", "data": data, **case.options}


def run(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        given = apart(build, CASES[name], Path(folder))
        return apart(measure, "ffn_surgery", given, {"data": None}) | {"run": name}


if __name__ == "__main__":
    print(table([run(name) for name in sys.argv[1:] or CASES]))
