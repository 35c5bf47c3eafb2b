"""Run converted models in other runtimes, and compare. scripts/runtimes.sh installs them first.

The difference is the largest in any output: a log-probability, or an encoder's last hidden state.
The exit status is 1 if one is too large, or if greedy decoding gives other tokens.
"""

import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import ffn_surgery

_MODELS = {
    "GPT-NeoX": "EleutherAI/pythia-70m",
    "GPT-2": "distilbert/distilgpt2",
    "BERT": "sentence-transformers/all-MiniLM-L6-v2",
}
_TEXT = "The old town lies on the north bank of the river, and most of its houses are"
_WRITTEN, _MOST_DIFFERENCE = 32, 0.02
_HERE = Path(__file__).parent

# What was run, its difference, and whether it holds.
type Result = tuple[str, str, bool]


def _run(*words: object) -> str:
    done = subprocess.run([*map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{words[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


@dataclass
class Subject:
    family: str
    work: Path

    @cached_property
    def folder(self) -> Path:
        """Briefly fitted, since it is compared only with itself."""
        if not (out := self.work / "models" / self.family).exists():
            brief = {"tokens": 8192, "held_out_tokens": 256, "max_length": 128, "breadth": 0}
            ffn_surgery.convert(_MODELS[self.family], out, data=_HERE.parent / "docs", **brief)
        return out

    def exported(self, format_: str) -> Path:
        if not (out := self.folder.with_name(f"{self.family}-{format_}")).exists():
            ffn_surgery.export(self.folder, out, format=format_)
        return out

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=True)

    @cached_property
    def model(self) -> Any:
        auto = (
            transformers.AutoModel if self.family == "BERT" else transformers.AutoModelForCausalLM
        )
        return auto.from_pretrained(self.folder, trust_remote_code=True, dtype=torch.float32)

    @cached_property
    def ids(self) -> list[int]:
        """The text, and what a language model writes after it."""
        ids = self.tokenizer(_TEXT, return_tensors="pt").input_ids
        if self.model.can_generate():
            ids = self.model.generate(ids, max_new_tokens=_WRITTEN, do_sample=False)
        return ids[0].tolist()

    @torch.no_grad()
    def compared(self, outputs: Any) -> Result:
        ours, theirs = self.model(torch.tensor([self.ids]))[0][0], torch.tensor(np.array(outputs))
        is_same = True
        if self.model.can_generate():
            ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
            is_same = theirs.argmax(-1)[-_WRITTEN - 1 : -1].tolist() == self.ids[-_WRITTEN:]
        difference = float((ours - theirs).abs().max())
        return self.family, f"{difference:.1e}", is_same and difference < _MOST_DIFFERENCE

    def compared_in(self, route: str) -> Result:
        """In that route's own environment."""
        np.save(path := self.work / route / "values.npy", self.ids)
        _run(self.work / route / "bin/python", _HERE / f"in_{route}.py", self.folder, path)
        return self.compared(np.load(path))


def llama_cpp(subjects: dict[str, Subject]) -> Iterator[Result]:
    subject = subjects["GPT-NeoX"]
    tools, file = subject.work / "llama.cpp/bin", subject.exported("gguf") / "model.gguf"
    greedy = "-n", _WRITTEN, "--temp", 0, "-no-cnv", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    text = _run(tools / "llama-completion", "-m", file, "-p", _TEXT, *greedy)
    is_same = text.strip() == subject.tokenizer.decode(subject.ids).strip()
    yield subject.family, f"{'the same' if is_same else 'other'} {_WRITTEN} greedy tokens", is_same

    sample, logits = _HERE.parent / "docs/method.md", file.parent.parent / "logits.bin"
    scoring = "-c", 256, "--chunks", 4, "-fa", "off", "--kl-divergence-base", logits
    _run(tools / "llama-perplexity", "-m", file, "-f", sample, *scoring)
    for kind in ("Q8_0", "Q4_K"):
        _run(tools / "llama-quantize", file, small := logits.with_name(f"{kind}.gguf"), kind)
        said = _run(tools / "llama-perplexity", "-m", small, *scoring, "--kl-divergence")
        kl = float(re.findall(r"Mean\s+KLD:\s+(\S+)", said)[0])
        yield f"{subject.family}, {kind}", f"KL {kl:.3f}", _stored_types(small) <= _TYPES[kind]


_TYPES = {"Q8_0": {"F32", "Q8_0"}, "Q4_K": {"F32", "Q4_K", "Q6_K"}}


def _stored_types(path: Path) -> set[str]:
    """A matrix whose rows do not divide evenly falls back to another type."""
    import gguf

    return {each.tensor_type.name for each in gguf.GGUFReader(path).tensors}


def ctranslate2(subjects: dict[str, Subject]) -> Iterator[Result]:
    import ctranslate2

    for subject in subjects.values():
        where = str(subject.exported("ctranslate2") / "ctranslate2")
        kind = ctranslate2.Encoder if subject.family == "BERT" else ctranslate2.Generator
        outputs = kind(where, compute_type="float32").forward_batch([subject.ids])
        yield subject.compared(np.array(getattr(outputs, "last_hidden_state", outputs))[0])


_ROUTES: dict[str, Callable[[dict[str, Subject]], Iterator[Result]]] = {
    "llama.cpp": llama_cpp,
    "ctranslate2": ctranslate2,
    "onnx": lambda subjects: (each.compared_in("onnx") for each in subjects.values()),
    "vllm": lambda subjects: (subjects[name].compared_in("vllm") for name in ("GPT-NeoX", "GPT-2")),
}


def main(work: str, *routes: str) -> int:
    subjects, all_hold = {family: Subject(family, Path(work)) for family in _MODELS}, True
    for route in routes:
        for what, difference, holds in _ROUTES[route](subjects):
            print(
                f"| {what} | {route} | {difference} | {'holds' if holds else 'FAILS'} |", flush=True
            )
            all_hold &= holds
    return int(not all_hold)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
