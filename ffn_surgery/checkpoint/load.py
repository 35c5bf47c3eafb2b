"""Build a checkpoint's model, with or without its weights, and its tokenizer and task."""

import copy
import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from ffn_surgery.checkpoint.classes import Classes
from ffn_surgery.checkpoint.source import Source
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.tasks.causal_lm import CausalLM
from ffn_surgery.tasks.task import Task

_DAMAGED = "Check that config.json belongs to these weights, or copy the checkpoint again."


@dataclass(frozen=True)
class Loader:
    source: Source

    @cached_property
    def classes(self) -> Classes:
        return Classes.of(self.source)

    @cached_property
    def _builders(self) -> tuple[Any, Any]:
        classes = self.classes
        return classes.converted() if self.source.is_converted else (classes.config, classes.model)

    @cached_property
    def config(self) -> Any:
        config_class = self._builders[0]
        with explained(f"Cannot read the config of {self.source.name}", _DAMAGED):
            return config_class.from_pretrained(self.source.name, revision=self.source.revision)

    @cached_property
    def tokenizer(self) -> Any:
        cure = "Save the model's tokenizer into the same folder, with `tokenizer.save_pretrained`."
        with explained(f"Cannot load the tokenizer of {self.source.name}", cure):
            tokenizer = AutoTokenizer.from_pretrained(
                self.source.name, config=self.config, **self.source.hub_arguments
            )
        # With no tokenizer files, transformers builds one that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise SurgeryError(f"{self.source.name} has no tokenizer.", cure)
        return tokenizer

    def task(self) -> Task:
        if self.classes.model is not self.classes.heads.get("AutoModelForCausalLM"):
            raise SurgeryError(
                f"{self.source.name} is a {self.classes.model.__name__}, and this release "
                "converts causal language models only.",
                "Give a model that loads with AutoModelForCausalLM, such as distilbert/distilgpt2.",
            )
        return CausalLM(self.config.get_text_config(), self.tokenizer)

    def skeleton(self) -> PreTrainedModel:
        """The model with each weight a view of one number: it runs, and takes no memory.

        Unlike the meta device, it also runs code whose control flow depends on values.
        """
        model_class, config = self._builders[1], copy.deepcopy(self.config)
        # The grouped kernels for experts need real strides.
        config._experts_implementation = "eager"
        with explained(f"Cannot build {self.source.name}", _DAMAGED):
            with init_empty_weights(include_buffers=False):
                model = model_class._from_config(config, dtype=torch.float32)
            model.tie_weights()
        stand_ins: dict[nn.Parameter, nn.Parameter] = {}
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                constant = torch.tensor(0.01).to(weight.dtype).expand(weight.shape)
                setattr(module, name, stand_ins.setdefault(weight, nn.Parameter(constant, False)))
        return model.eval()

    def model(self, device: torch.device) -> PreTrainedModel:
        """In float32, frozen, with dropout off."""
        source, model_class = self.source, self._builders[1]
        # Refuse pickled, quantised and damaged weights, and fetch now what saving will need.
        _ = source.dtype, source.licence_files
        with explained(f"Cannot load the weights of {source.name}", _DAMAGED):
            model, info = model_class.from_pretrained(
                source.name,
                revision=source.revision,
                config=self.config,
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
            )
        if missing := sorted(info["missing_keys"]):
            raise SurgeryError(
                f"{source.name} lacks {len(missing)} of its weights, such as {missing[0]}.",
                _DAMAGED,
            )
        if broken := first_not_finite(model):
            raise SurgeryError(
                f"{broken} of {source.name} holds NaN or infinity.",
                "Use an earlier checkpoint, from before its training diverged.",
            )
        return model.requires_grad_(False).eval().to(device)


def first_not_finite(model: nn.Module) -> str | None:
    return next((name for name, p in model.named_parameters() if not p.isfinite().all()), None)


def weights_sha256(model: nn.Module) -> str:
    """A hash of the float32 values alone, so renaming or resharding does not change it."""
    tensors = (weight.detach().cpu().contiguous().numpy() for weight in model.parameters())
    digests = sorted(hashlib.sha256(tensor.data).digest() for tensor in tensors)
    return hashlib.sha256(b"".join(digests)).hexdigest()
