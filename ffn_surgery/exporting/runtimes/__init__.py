"""Runtimes with a file format of their own. Each is written beside the model, in its folder."""

from pathlib import Path
from typing import Protocol

from transformers import PreTrainedModel

from ffn_surgery.exporting.runtimes import ctranslate2, llama_cpp
from ffn_surgery.models.load import Loader
from ffn_surgery.surgery.site import Plan


class Runtime(Protocol):
    def needs(self, plan: Plan, loader: Loader) -> tuple[str, int]:
        """The format to write it from, and what the widths should divide by. It refuses a model
        that the runtime would get wrong.
        """

    def write(self, model: PreTrainedModel, folder: Path) -> None:
        """`folder` holds that model already."""


RUNTIMES: dict[str, Runtime] = {"gguf": llama_cpp, "ctranslate2": ctranslate2}
