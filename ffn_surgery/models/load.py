"""Build a checkpoint's model, with or without its weights."""

import copy
import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.models.agreement import MISFIT, absent_weights
from ffn_surgery.models.classes import Classes, is_stock
from ffn_surgery.models.mapped import Fill, left_on_disk, load_through
from ffn_surgery.models.names import stored_keys
from ffn_surgery.models.preprocessors import Preprocessors
from ffn_surgery.models.probe import Probe, find_probe
from ffn_surgery.models.sentence import SentenceModules
from ffn_surgery.models.source import Source
from ffn_surgery.models.streaming import placed
from ffn_surgery.models.weights import FLOATS, Weights
from ffn_surgery.runtime.offload import IN_MEMORY, Offload, bytes_of
from ffn_surgery.runtime.precision import Dtypes


@dataclass(frozen=True)
class Loader:
    """`spare_weights` are those of other heads, such as BERT's pooler beside its masked LM.

    `model` finds them, and they are saved again so that those heads still have them.
    """

    source: Source
    spare_weights: dict[str, Tensor] = field(default_factory=dict)
    _keys: dict[str, str] = field(default_factory=dict)

    @cached_property
    def weights(self) -> Weights:
        return Weights.of(self.source)

    @cached_property
    def classes(self) -> Classes:
        return Classes.of(self.source)

    @cached_property
    def _builders(self) -> tuple[Any, Any]:
        classes = self.classes
        return classes.converted() if self.source.is_grafted else (classes.config, classes.model)

    @cached_property
    def config(self) -> Any:
        config_class = self._builders[0]
        with explained(f"Cannot read the config of {self.source.name}", MISFIT):
            return config_class.from_pretrained(self.source.name, revision=self.source.revision)

    @cached_property
    def preprocessors(self) -> Preprocessors:
        return Preprocessors(self.source, self.config)

    @cached_property
    def sentence_modules(self) -> SentenceModules | None:
        return SentenceModules.of(self.source)

    @cached_property
    def probe(self) -> Probe:
        return find_probe(self.skeleton)

    @cached_property
    def for_the_card(self) -> dict[str, Any]:
        """The fields of an Origin that a model card needs."""
        return {"auto_class": self.classes.autos[0], "card": self.source.card}

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model with each weight a view of one number: it runs, and takes no memory.

        Unlike the meta device, it also runs code whose control flow depends on values.
        """
        return self._skeleton(self._builders[1])

    @property
    def ungrafted_skeleton(self) -> PreTrainedModel:
        """With the MLPs that a converted model had."""
        return self._skeleton(self.classes.model)

    def _skeleton(self, model_class: Any) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        # The grouped kernels for experts need real strides.
        config._experts_implementation = "eager"
        with explained(f"Cannot build {self.source.name}", MISFIT):
            with init_empty_weights(include_buffers=False):
                model = model_class._from_config(config, dtype=torch.float32)
            model.tie_weights()
        stand_ins: dict[nn.Parameter, nn.Parameter] = {}
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                constant = torch.tensor(0.01).to(weight.dtype).expand(weight.shape)
                setattr(module, name, stand_ins.setdefault(weight, nn.Parameter(constant, False)))
        return model.eval()

    def model(self, device: torch.device, offload: Offload = IN_MEMORY) -> PreTrainedModel:
        """In float32, frozen, with dropout off."""
        from_pretrained = self._from_pretrained()
        with self._loading():
            model, info = load_through(offload, from_pretrained)
        self._check(dict(model.named_parameters()), self._absent(model, info))
        if self.weights.are_pickled and not offload.holds_weights:
            # A pickle's tensors may be views, even of each other.
            for weight in model.parameters():
                weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        stored = self.weights.stored
        unused = {self._keys[name]: name for name in info["unexpected_keys"] if name in self._keys}
        # Old checkpoints also store masks and position ids, which are no weights.
        spare = {
            key for key in unused if stored[key].is_floating_point() and stored[key].ndim in (1, 2)
        }
        self.spare_weights.update({unused[key]: t for key, t in self.weights.read(spare).items()})
        return placed(model.requires_grad_(False).eval(), device)

    def with_head(self, head: Any, config: Any) -> tuple[PreTrainedModel, set[str]]:
        """As another of its classes, and the names of the weights that it has none for."""
        model_class = self.classes.grafted(head, type(config)) if self.source.is_grafted else head
        with self._loading():
            model, info = self._from_pretrained(model_class)(
                config=config, output_loading_info=True
            )
        return model, {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}

    def copy_all_but_weights(self, folder: Path) -> None:
        """Nor the config. They are what a model that is saved there needs beside it."""
        self.preprocessors.save(folder)
        if self.sentence_modules:
            self.sentence_modules.save(folder)
        for path in self.source.licence_files:
            shutil.copyfile(path, folder / path.name)

    def copy_own_code(self, folder: Path) -> None:
        for class_ in {self.classes.config, *self.classes.heads.values()}:
            if not is_stock(class_):
                custom_object_save(class_, folder)

    @contextmanager
    def in_parts(self, folder: Path) -> Iterator[tuple[PreTrainedModel, Fill]]:
        """The same model with its weights still on disk, and what reads those of one module."""
        from_pretrained = self._from_pretrained()
        with ExitStack() as stack:
            with self._loading():
                lazily = left_on_disk(from_pretrained, folder, Tensor.clone)
                model, info, fill = stack.enter_context(lazily)
            absent = self._absent(model, info)

            def read(part: nn.Module) -> list[nn.Parameter]:
                with self._loading():
                    weights = fill(part)
                fresh = set(weights)
                self._check({k: w for k, w in model.named_parameters() if w in fresh}, absent)
                return weights

            yield model, read

    def stored_dtype(self, name: str) -> torch.dtype | None:
        """That of one of the loaded model's tensors in the files. float64 was read as float32."""
        if name not in self._keys:
            return None
        dtype = self.weights.stored[self._keys[name]].dtype
        return dtype if dtype in FLOATS else torch.float32

    def dtypes(self, model: nn.Module) -> Dtypes:
        """Those of a model that this loaded."""
        dtypes = Dtypes(self.weights.dtype)
        for name, weight in model.named_parameters(remove_duplicate=False):
            dtypes.assign(weight, self.stored_dtype(name) or dtypes.usual)
        return dtypes

    def _loading(self) -> AbstractContextManager[None]:
        return explained(f"Cannot load the weights of {self.source.name}", MISFIT)

    def _from_pretrained(self, model_class: Any = None) -> Callable[..., Any]:
        source, weights, model_class = self.source, self.weights, model_class or self._builders[1]
        # Refuse unsafe, quantised and damaged weights, and fetch now what saving will need.
        _ = weights.dtype, source.licence_files, source.card, self.preprocessors.to_save
        # Tensors of the wrong shape are refused afterwards, by name.
        how = {"config": self.config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
        load = partial(model_class.from_pretrained, **how, revision=source.revision)
        if not weights.are_pickled:
            return partial(load, source.name, variant=weights.variant, use_safetensors=True)
        # Shown a pickle on the hub, transformers would have a pull request opened to convert it.
        settings = self._generation_config() if model_class.can_generate() else None
        return partial(load, None, state_dict=weights.unpickled(), generation_config=settings)

    def _generation_config(self) -> GenerationConfig:
        """Old checkpoints keep it in the model's config."""
        name = GENERATION_CONFIG_NAME if self.source.file(GENERATION_CONFIG_NAME) else CONFIG_NAME
        with explained(f"Cannot read {name} of {self.source.name}", "Mend it, or copy it again."):
            return GenerationConfig.from_pretrained(
                self.source.name,
                name,
                revision=self.source.revision,
                _from_model_config=name == CONFIG_NAME,
            )

    def _absent(self, model: PreTrainedModel, info: dict[str, Any]) -> set[str]:
        self._keys.update(stored_keys(model, self.weights.stored))
        return absent_weights(model, info, self.weights, self._keys)

    def _check(self, weights: dict[str, nn.Parameter], absent: set[str]) -> None:
        for key in absent & weights.keys():
            _fill(weights[key])
        if broken := first_not_finite(weights.items()):
            raise SurgeryError(
                f"{broken} of {self.source.name} holds NaN or infinity.",
                "Use an earlier checkpoint, from before its training diverged.",
            )


def _fill(weight: nn.Parameter) -> None:
    """Random, as transformers would leave it, but the same in every run so that the hash holds."""
    weight.data = torch.from_numpy(np.random.RandomState(0).normal(0, 0.02, weight.shape)).float()


def first_not_finite(weights: Iterable[tuple[str, Tensor]]) -> str | None:
    return next((name for name, weight in weights if not weight.isfinite().all()), None)


def weights_sha256(model: nn.Module) -> str:
    """A hash of the float32 values alone, so renaming or resharding does not change it."""
    return joint_sha256(map(weight_digest, model.parameters()))


def weight_digest(weight: Tensor) -> bytes:
    return hashlib.sha256(bytes_of(weight)).digest()


def joint_sha256(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
