"""Peak memory of each command on some data and on ten times as much, all of which it uses.

    python scripts/memory.py [--commands evaluate,recover,convert] [KIND...]

The models are tiny and random, so that any growth with the data stands out.
"""

import argparse
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmark import apart, peak_memory

# Rows in the smaller data set, and the words in each.
KINDS = {
    "text": (100, 500),
    "short rows": (4000, 10),
    "long rows": (30, 40_000),
    "pictures": (150, 0),
    "audio": (100, 0),
}
_WORDS = 2000


def build(kind: str, folder: Path) -> None:
    """A model, converted, with data in `1` and `10`."""
    import numpy as np
    import transformers as tf
    from scaling import word_tokenizer

    import ffn_surgery

    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2, "vocab_size": _WORDS}
    parts: tuple[Any, Any]
    if kind == "pictures":
        parts = tf.ViTForImageClassification(tf.ViTConfig(**small)), tf.ViTImageProcessor()
    elif kind == "audio":
        config = tf.Wav2Vec2Config(**small, conv_dim=[4] * 7)
        parts = tf.Wav2Vec2ForSequenceClassification(config), tf.Wav2Vec2FeatureExtractor()
    elif kind == "text":
        config = tf.GPTNeoXConfig(**small, max_position_embeddings=256)
        parts = tf.GPTNeoXForCausalLM(config), word_tokenizer(_WORDS)
    else:
        config = tf.BertConfig(**small, max_position_embeddings=128)
        parts = tf.BertForSequenceClassification(config), word_tokenizer(_WORDS)
    for part in parts:
        part.save_pretrained(folder / "model")

    (rows, words), rng = KINDS[kind], np.random.default_rng(0)
    for times in (1, 10):
        (data := folder / str(times)).mkdir()
        for row in range(times * rows):
            if kind == "pictures":
                from PIL import Image

                Image.fromarray(rng.integers(256, size=(48, 48, 3), dtype="u1")).save(
                    data / f"{row}.png"
                )
            elif kind == "audio":
                import soundfile

                soundfile.write(data / f"{row}.wav", rng.uniform(-1, 1, 80_000), 16_000)
            else:
                text = " ".join(f"w{word}" for word in rng.integers(_WORDS, size=words))
                with (data / "rows.jsonl").open("a") as file:
                    print(json.dumps({"text": text}), file=file)
    brief = {"data": folder / "1", "tokens": 2000, "held_out_tokens": 200, "epochs": 0.1}
    ffn_surgery.convert(folder / "model", folder / "converted", **brief)


def peak(command: str, folder: Path, times: int) -> int:
    from ffn_surgery.cli import main

    model = folder / ("model" if command == "convert" else "converted")
    out = [] if command == "evaluate" else [folder / f"{command} {times}"]
    words = [command, model, *out, "--data", folder / str(times), "--tokens", 10**7, "--json"]
    with (folder / "result.json").open("w") as file, redirect_stdout(file):
        if status := main([*map(str, words)]):
            raise SystemExit(status)
    return peak_memory()


def measure(kind: str, commands: list[str]) -> dict[str, list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        apart(build, kind, Path(folder))
        return {each: [apart(peak, each, Path(folder), n) for n in (1, 10)] for each in commands}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--commands", default="evaluate,recover,convert")
    given = parser.parse_args()
    for kind in given.kinds:
        for command, (less, more) in measure(kind, given.commands.split(",")).items():
            rise = f"{less / 1e6:.0f} to {more / 1e6:.0f} MB, {more / less - 1:+.0%}"
            print(f"{kind}, {command}: {rise}", flush=True)
