"""A checkpoint's files of weights: which they are, and what they hold. None of them runs code."""

import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.models.source import UNQUANTISED, Source
from ffn_surgery.runtime.progress import log

FLOATS = torch.float32, torch.float16, torch.bfloat16
_AGAIN = "Copy or download the checkpoint again."
# In the order in which transformers looks for them.
_STEMS = {"safetensors": "model", "bin": "pytorch_model"}
# The same weights at another precision, from the most exact.
_PRECISIONS = "fp32", "fp16", "bf16"
_VARIANT = re.compile(
    r"(?:pytorch_)?model\.(?:(?P<whole>\w+)\.(?:safetensors|bin)"
    r"|(?:safetensors|bin)\.index\.(?P<sharded>\w+)\.json)"
)


@dataclass(frozen=True)
class Weights:
    """A `variant` is the fp16 of model.fp16.safetensors."""

    source: Source
    files: list[Path]
    variant: str | None = None

    @classmethod
    def of(cls, source: Source) -> Self:
        if named := (None if source.is_grafted else source.config.get("transformers_weights")):
            suffix = "safetensors"
            if named.removesuffix(".index.json").endswith(suffix) and source.file(named):
                return cls(source, _files(source, named, suffix))
            raise SurgeryError(
                f"The config.json of {source.name} names {named} as its weights, which is missing "
                "or is not safetensors.",
                f"{_AGAIN} Or delete `transformers_weights` from that file.",
            )
        for variant in _variants(source):
            dot = f".{variant}" if variant else ""
            for suffix, stem in _STEMS.items():
                for name in (f"{stem}{dot}.{suffix}", f"{stem}.{suffix}.index{dot}.json"):
                    if source.file(name):
                        if variant:
                            log(f"Reading the variant `{variant}` of {source.name}, in {name}.")
                        return cls(source, _files(source, name, suffix), variant)
        raise SurgeryError(
            f"{source.name} has neither model.safetensors nor pytorch_model.bin, nor shards.",
            "Give a folder written by `save_pretrained`. On the hub, check your connection.",
        )

    @property
    def are_pickled(self) -> bool:
        return self.files[0].suffix == ".bin"

    def unpickled(self) -> dict[str, Tensor]:
        """Mapped from the files, but for those that are stored transposed."""
        return {key: t.contiguous() for path in self.files for key, t in read_pickled(path).items()}

    @cached_property
    def stored(self) -> dict[str, Tensor]:
        """Each tensor's shape and dtype, on the meta device."""
        found: dict[str, Tensor] = {}
        for path in self.files:
            with explained(f"{path.name} of {self.source.name} is damaged", _AGAIN):
                if self.are_pickled:
                    found |= {key: t.to("meta") for key, t in read_pickled(path).items()}
                else:
                    found |= load_state_dict(path, "meta")
        return found

    @cached_property
    def dtype(self) -> torch.dtype:
        """That of most of the stored weights, whatever the config says."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self.stored.values():
            # Old checkpoints store large attention masks, which have four dimensions.
            sizes[tensor.dtype] += tensor.numel() * (tensor.ndim <= 2)
        commonest = max(sizes, key=sizes.__getitem__, default=None)
        if commonest == torch.float64:
            raise SurgeryError(f"{self.source.name} is in float64.", "Save it in float32.")
        if commonest not in FLOATS:
            raise SurgeryError(
                f"{self.source.name} stores {commonest or 'no'} weights, so it looks quantised.",
                UNQUANTISED,
            )
        return commonest

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for path in self.files if keys else ():
            if self.are_pickled:
                found |= {key: t.clone() for key, t in read_pickled(path).items() if key in keys}
                continue
            with safe_open(path, "pt") as file:
                found |= {key: file.get_tensor(key) for key in file.offset_keys() if key in keys}
        return found


def read_pickled(path: Path) -> dict[str, Tensor]:
    """Through torch's `weights_only` loader, which builds tensors and containers, and no more."""
    cure = "If you trust it, load it yourself, and save its tensors alone with `save_pretrained`."
    try:
        stored = torch.load(
            path, "cpu", weights_only=True, mmap=(is_zip := zipfile.is_zipfile(path))
        )
    except pickle.UnpicklingError as error:
        if not is_zip:
            raise SurgeryError(
                f"{path} is damaged, or in the format of before torch 1.6, which torch cannot "
                "read safely.",
                cure,
            ) from None
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"{found[1]}, which could run code" if found else "more than tensors, or is damaged"
        raise SurgeryError(f"The pickle {path} holds {what}, so it is not loaded.", cure) from None
    entries = stored.items() if isinstance(stored, dict) else [("its content", stored)]
    for name, value in entries:
        if not (isinstance(stored, dict) and isinstance(name, str) and isinstance(value, Tensor)):
            raise SurgeryError(
                f"The pickle {path} holds more than named tensors: {name} is a "
                f"{type(value).__name__}.",
                cure,
            )
    return stored


def _variants(source: Source) -> Iterator[str | None]:
    """Any other variant, such as `ema`, is other weights, and serves only if it is alone."""
    yield None
    yield from _PRECISIONS
    names = (path.name for path in source.folder.iterdir()) if source.folder else ()
    found = sorted({m["whole"] or m["sharded"] for m in map(_VARIANT.fullmatch, names) if m})
    if len(found) > 1:
        raise SurgeryError(
            f"{source.name} has only variants of its weights: {', '.join(found)}.",
            "Move all but one of them out of the folder.",
        )
    yield from found


def _files(source: Source, name: str, suffix: str) -> list[Path]:
    names = [name]
    if name.endswith(".json"):
        with explained(f"{name} of {source.name} is damaged", _AGAIN):
            names = sorted(set(source.read_json(name)["weight_map"].values()))
    files = {each: each.endswith(f".{suffix}") and source.file(each) for each in names}
    for each, path in files.items():
        if not path:
            raise SurgeryError(
                f"{source.name} lists the shard {each}, which is missing or is not .{suffix}.",
                _AGAIN,
            )
    return [path for path in files.values() if path]
