"""A checkpoint's tokenizer and processors: load them, and carry them into the output."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import custom_object_save

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.models.classes import is_stock
from ffn_surgery.models.source import Source

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
# A processor with several keeps these in subfolders.
_FURTHER_TOKENIZERS = [f"{use}_tokenizer" for use in ("qformer", "char", "protein", "alignment")]
# These are copied as they are, so that `export` needs no image or audio library.
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
    "normalizer.json",
)


@dataclass(frozen=True)
class Preprocessors:
    source: Source
    config: Any

    @cached_property
    def tokenizer(self) -> Any:
        return self._new_tokenizer()

    def _new_tokenizer(self, subfolder: str = "") -> Any:
        where = {"subfolder": subfolder} if subfolder else {"config": self.config}
        tokenizer = self._load("tokenizer", "AutoTokenizer", **where)
        # With no tokenizer files, transformers builds one that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise SurgeryError(f"{self.source.name} has no tokenizer.", _cure("tokenizer"))
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        return self._load("image_processor", "AutoImageProcessor")

    @cached_property
    def feature_extractor(self) -> Any:
        return self._load("feature_extractor", "AutoFeatureExtractor")

    @cached_property
    def processor(self) -> Any:
        return self._load("processor", "AutoProcessor")

    def _load(self, name: str, auto: str, **arguments: Any) -> Any:
        with explained(
            f"Cannot load the {name.replace('_', ' ')} of {self.source.name}", _cure(name)
        ):
            load = getattr(transformers, auto).from_pretrained
            return load(self.source.name, **arguments, **self.source.hub_arguments)

    @cached_property
    def to_save(self) -> tuple[dict[str, Any], list[Path]]:
        """The tokenizer of each subfolder, and the files, that the output needs.

        The tokenizers are new, since one that has been called would save that call's truncation.
        """
        files = list(filter(None, map(self.source.file, _PROCESSOR_FILES)))
        folders = [""] if any(map(self.source.file, _TOKENIZER_FILES)) else []
        if files:
            folders += [
                f for f in _FURTHER_TOKENIZERS if self.source.file(f"{f}/tokenizer_config.json")
            ]
        return {folder: self._new_tokenizer(folder) for folder in folders}, files

    def save(self, folder: Path) -> None:
        tokenizers, files = self.to_save
        for subfolder, tokenizer in tokenizers.items():
            if is_stock(type(tokenizer)):
                # It would point at code that was not used, and is not copied.
                tokenizer.init_kwargs.pop("auto_map", None)
            tokenizer.save_pretrained(folder / subfolder)
            _use_older_names(folder / subfolder / "tokenizer_config.json")
        for path in files:
            shutil.copyfile(path, folder / path.name)
            for auto in (self.source.read_json(path.name) or {}).get("auto_map", ()):
                if self.source.trust_remote_code and auto.endswith(("Processor", "Extractor")):
                    custom_object_save(type(self._load("processor", auto)), folder)


def _use_older_names(path: Path) -> None:
    """transformers 4 fails on the newer ones, and 5 reads both."""
    fields = json.loads(path.read_bytes())
    if fields.get("tokenizer_class") == "TokenizersBackend":
        fields["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(fields.get("extra_special_tokens"), list):
        fields["additional_special_tokens"] = fields.pop("extra_special_tokens")
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def _cure(name: str) -> str:
    return f"Save it into the model's folder, with `{name}.save_pretrained`."
