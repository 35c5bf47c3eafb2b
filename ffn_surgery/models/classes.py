"""Which classes a checkpoint is built from, and the file that declares their SwiGLU subclasses."""

import inspect
from dataclasses import dataclass
from textwrap import indent
from typing import Any, Self

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ffn_surgery.composed_swiglu import stock_heads
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.modeling_swiglu import ARCHITECTURE_PREFIX, SwiGLUConfig, SwiGLUModel
from ffn_surgery.models.source import Source

CLASSES_MODULE = "swiglu_classes"

_HEADER = '''"""This checkpoint's classes: the original's, with SwiGLU blocks in place of the MLPs.

They keep the original names, because transformers looks tokenizers and losses up by name.
"""

from contextlib import suppress

from .composed_swiglu import allow_composition

# transformers 4 copies only the files that this one names.
from .lora_swiglu import reach_blocks  # noqa: F401
from .modeling_swiglu import SwiGLUConfig, SwiGLUModel
'''
_OTHER_HEAD = "# Another release of transformers may lack this head.\nwith suppress(ImportError):\n"


@dataclass(frozen=True)
class Classes:
    """The original's classes. `own_code` is its auto_map, if they come from its own files."""

    config: Any
    model: Any
    heads: dict[str, Any]
    own_code: dict[str, str]

    @classmethod
    def of(cls, source: Source) -> Self:
        config = source.config
        # timm writes its own kind of config.
        model_type = str(
            config.get("model_type", "timm_wrapper" if "pretrained_cfg" in config else None)
        )
        own_code = (
            config["swiglu"].get("own_code") if source.is_converted else config.get("auto_map")
        )
        if own_code and source.trust_remote_code:
            with explained(f"Cannot load the code of {source.name}", "Install what it imports."):
                heads = {
                    auto: get_class_from_dynamic_module(ref, source.name, revision=source.revision)
                    for auto, ref in own_code.items()
                    if auto == "AutoConfig" or auto.startswith("AutoModel")
                }
            config_class = heads.pop("AutoConfig", None) or transformers.CONFIG_MAPPING[model_type]
            named = {"AutoConfig": config_class, **heads}
            own_code = {auto: _reference(c) for auto, c in named.items() if auto in own_code}
        elif model_type in transformers.CONFIG_MAPPING and not (own_code and source.is_converted):
            config_class, own_code = transformers.CONFIG_MAPPING[model_type], {}
            heads = stock_heads(config_class, _saved_name(source))
        elif own_code:
            raise SurgeryError(
                f"{source.name} needs its own code to run.",
                "Read that code, and if you trust it, add --trust-remote-code.",
            )
        else:
            raise SurgeryError(
                f"transformers {transformers.__version__} does not know the model type "
                f"`{model_type}` of {source.name}.",
                "Check its config.json, or upgrade transformers.",
            )
        model = _main_class(source, config_class, heads)
        # Otherwise the converted model could not be loaded. AutoBackbone takes no local folder.
        if not (classes := cls(config_class, model, heads, own_code)).autos:
            heads["AutoModel"] = model
        return classes

    @property
    def autos(self) -> list[str]:
        """The AutoModel classes that build the model."""
        return [a for a, head in self.heads.items() if head is self.model and a != "AutoBackbone"]

    def converted(self) -> tuple[Any, Any]:
        """The config and model classes of `declarations`, made without running a folder's code."""
        config = type(self.config.__name__, (SwiGLUConfig, self.config), {})
        return config, self.grafted(self.model, config)

    @staticmethod
    def grafted(head: Any, config: Any) -> Any:
        return type(head.__name__, (SwiGLUModel, head), {"config_class": config})

    def auto_map(self) -> dict[str, str]:
        named = {"AutoConfig": self.config, **self.heads}
        return {auto: f"{CLASSES_MODULE}.{class_.__name__}" for auto, class_ in named.items()}

    def declarations(self) -> str:
        """Python source. Every name in it comes from a loaded class, none from a file's text."""
        config = self.config.__name__
        parts = [
            _HEADER + _import(self.config) + _import(self.model),
            f"class {config}(SwiGLUConfig, _{config}):\n    pass\n",
        ]
        for head in sorted(set(self.heads.values()), key=lambda class_: class_.__name__):
            name = head.__name__
            declared = f"class {name}(SwiGLUModel, _{name}):\n    config_class = {config}\n"
            if head is not self.model:
                declared = _OTHER_HEAD + indent(f"{_import(head)}\n{declared}", "    ")
            parts.append(declared)
        return "\n\n".join([*parts, f"allow_composition({config})\n"])


def is_stock(class_: Any) -> bool:
    return str(class_.__module__).startswith("transformers.")


def _import(class_: Any) -> str:
    home = "transformers" if is_stock(class_) else "." + _reference(class_).split(".")[0]
    return f"from {home} import {class_.__name__} as _{class_.__name__}\n"


def _reference(class_: Any) -> str:
    return f"{inspect.getmodulename(inspect.getfile(class_))}.{class_.__name__}"


def _saved_name(source: Source) -> str:
    return str((source.config.get("architectures") or [""])[0]).removeprefix(ARCHITECTURE_PREFIX)


def _main_class(source: Source, config_class: Any, heads: dict[str, Any]) -> Any:
    """The class that the checkpoint was saved from."""
    saved = _saved_name(source)
    for head in heads.values():
        if head.__name__.lower() == saved.lower():
            return head
    stock = getattr(transformers, saved, None)
    if getattr(stock, "config_class", None) is config_class:
        return stock
    decoder_only = "AutoModelForMaskedLM" not in heads and not source.config.get(
        "is_encoder_decoder"
    )
    causal = saved.endswith("ForCausalLM") or (not saved and decoder_only)
    # Old checkpoints name classes that have since been renamed.
    named = {"T5WithLMHeadModel": "Seq2SeqLM"}.get(saved, saved.partition("For")[2])
    kind = "CausalLM" if causal else named
    if found := heads.get(f"AutoModelFor{kind}") or heads.get("AutoModel"):
        return found
    raise SurgeryError(
        f"Cannot tell which class {source.name} was saved from.",
        'Name it under "architectures" in its config.json.',
    )
