"""The parts of a sentence-transformers folder that lie outside the transformers model."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from ffn_surgery.errors import explained
from ffn_surgery.models.source import Source
from ffn_surgery.models.weights import read_pickled

_LIMITS, _PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
_SETTINGS = "modules.json", _LIMITS, _PROMPTS
_WEIGHTS = "model.safetensors"
_PICKLES = "*.bin", "*.pt", "*.pth", "*.pkl"
_OLD_MODE_NAMES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "weightedmean": "weightedmean_tokens",
}
_SAVE_AGAIN = (
    "If you trust its files, load it in sentence-transformers and `save` it to a new folder."
)


def _weighted_mean(tokens: Tensor) -> Tensor:
    weights = torch.arange(1, tokens.shape[1] + 1).to(tokens)
    return weights @ tokens / weights.sum()


# Each takes (examples, positions, features), without padding.
POOLING: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda tokens: tokens[:, 0],
    "max": lambda tokens: tokens.amax(1),
    "mean": lambda tokens: tokens.mean(1),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(1) / tokens.shape[1] ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens: tokens[:, -1],
}


@dataclass(frozen=True)
class SentenceHead:
    """Pooling and the layers after it. The first `skipped` tokens, a prompt, are not pooled."""

    modes: Sequence[str]
    layers: Sequence[Callable[[Tensor], Tensor]] = ()
    max_length: int | None = None
    prompt: str = ""
    pools_prompt: bool = True

    def __call__(self, tokens: Tensor, skipped: int = 0) -> Tensor:
        vectors = torch.cat([POOLING[mode](tokens[:, skipped:]) for mode in self.modes], -1)
        for layer in self.layers:
            vectors = layer(vectors)
        return vectors


@dataclass(frozen=True)
class SentenceModules:
    """`modules` has the class name and the folder of each module after the transformer."""

    source: Source
    modules: list[tuple[str, Path]]

    @classmethod
    def of(cls, source: Source) -> Self | None:
        if (listed := source.read_json("modules.json", list)) is None:
            return None
        with explained(f"Cannot read the modules of {source.name}", _SAVE_AGAIN):
            named = [(e["type"].rpartition(".")[2], e["path"]) for e in listed if e["path"]]
            if any(Path(path).name != path or path == ".." for _, path in named):
                raise ValueError("a module's path is not the name of a folder")
            root = source.folder
            if root is None:
                patterns = ["modules.json", *(f"{path}/*" for _, path in named)]
                root = Path(
                    snapshot_download(
                        source.name, revision=source.revision, allow_patterns=patterns
                    )
                )
        modules = [(kind, root / path) for kind, path in named]
        for _, folder in modules:
            _unpickled(folder)
        return cls(source, modules)

    def head(self) -> SentenceHead | None:
        """None if a module is of a kind that is not known here. It is still carried over."""
        kinds = [kind for kind, _ in self.modules]
        if kinds[:1] != ["Pooling"] or not {*kinds[1:]} <= {"Dense", "Normalize"}:
            return None
        with explained(f"Cannot read the modules of {self.source.name}", _SAVE_AGAIN):
            pooling = self._config(self.modules[0][1])
            old = [m for m in POOLING if pooling.get(f"pooling_mode_{_OLD_MODE_NAMES.get(m, m)}")]
            modes = pooling.get("pooling_mode") or old or ["mean"]
            limits, prompts = (self.source.read_json(name) or {} for name in (_LIMITS, _PROMPTS))
            return SentenceHead(
                [modes] if isinstance(modes, str) else modes,
                [
                    self._dense(folder) if kind == "Dense" else functional.normalize
                    for kind, folder in self.modules[1:]
                ],
                limits.get("max_seq_length"),
                (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or "",
                pooling.get("include_prompt", True),
            )

    def _config(self, folder: Path) -> Any:
        return self.source.read_json(f"{folder.name}/config.json") or {}

    def _dense(self, folder: Path) -> Callable[[Tensor], Tensor]:
        name = self._config(folder).get("activation_function", "Tanh").rpartition(".")[2]
        activation = nn.Identity if name == "Identity" else getattr(nn.modules.activation, name)
        return partial(_dense, _unpickled(folder) or load_file(folder / _WEIGHTS), activation())

    def save(self, folder: Path) -> None:
        for path in filter(None, map(self.source.file, _SETTINGS)):
            shutil.copyfile(path, folder / path.name)
        # The export is loaded with its code, so it may hold none that the user did not trust.
        left_out = _PICKLES if self.source.trust_remote_code else (*_PICKLES, "*.py")
        for _, module in self.modules:
            (folder / module.name).mkdir(exist_ok=True)
            for path in module.rglob("*"):
                if path.is_file() and not any(map(path.match, left_out)):
                    copy = folder / module.name / path.relative_to(module)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy)
            if weights := _unpickled(module):
                save_file(weights, folder / module.name / _WEIGHTS)


def _unpickled(folder: Path) -> dict[str, Tensor]:
    """A module's weights, if it has them only as a pickle."""
    if any(folder.glob("*.safetensors")) or not any(folder.glob("*.bin")):
        return {}
    with explained(f"Cannot read the weights in {folder}", _SAVE_AGAIN):
        weights = read_pickled(folder / "pytorch_model.bin")
    return {key: tensor.contiguous().clone() for key, tensor in weights.items()}


def _dense(weights: dict[str, Tensor], activation: nn.Module, vectors: Tensor) -> Tensor:
    linear = [
        weights[key].to(vectors) for key in ("linear.weight", "linear.bias") if key in weights
    ]
    return activation(functional.linear(vectors, *linear))
