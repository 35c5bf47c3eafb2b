"""Lets a stock model that is put together from converted ones be saved and loaded again.

ffn_surgery copies this file, as it is, into every model that it converts. A class such as
EncoderDecoderModel would save its parts' weights without their code, and rebuild the old MLPs. So
it is made to save itself as a converted model, whose classes this module provides by name.
"""

import copy
import shutil
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from .lora_swiglu import reach_blocks
from .modeling_swiglu import FORMAT_VERSION, SwiGLUConfig, SwiGLUModel, described, present_blocks

FILES = [Path(__file__).with_name(f"{name}_swiglu.py") for name in ("composed", "lora", "modeling")]


def allow_composition(config_class: Any) -> None:
    """`from_encoder_decoder_pretrained` trusts the config's code, and then forgets that it did."""
    ours: dict[Any, Any] = {
        each.__bases__[-1]: each
        for each in SwiGLUModel.__subclasses__()
        if getattr(each, "config_class", None) is config_class
    }
    for auto, head in stock_heads(config_class.__bases__[-1]).items():
        if auto in ("AutoModel", "AutoModelForCausalLM") and head in ours:
            ours[head].register_for_auto_class(auto)
            getattr(transformers, auto).register(config_class, ours[head], exist_ok=True)
    watch_for_composition()


@cache
def watch_for_composition() -> None:
    """A module is not told when another takes it in. Only this hook of torch's sees that."""
    nn.modules.module.register_module_module_registration_hook(_notice)


def _notice(whole: nn.Module, name: str, part: nn.Module) -> None:
    if not isinstance(part, SwiGLUModel):
        return
    if getattr(transformers, type(whole).__name__, None) is type(whole):
        vars(whole)["save_pretrained"] = partial(_save, whole)
    elif hasattr(type(whole), "inject_adapter"):
        reach_blocks(whole)


def _save(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    own, stock, module = model.config, type(model), Path(__file__).stem
    heads = stock_heads(type(own), stock.__name__)
    autos = [auto for auto, head in heads.items() if head is stock] or ["AutoModel"]
    config = copy.copy(own)
    config.__class__ = subclass(own.__class__)
    config.swiglu = {"format_version": FORMAT_VERSION, "own_code": {}}
    config.swiglu |= described(model, present_blocks(model))
    config.auto_map = dict.fromkeys(autos, f"{module}.{stock.__name__}")
    config.auto_map["AutoConfig"] = f"{module}.{type(own).__name__}"
    Path(save_directory).mkdir(parents=True, exist_ok=True)
    for path in FILES:
        shutil.copyfile(path, Path(save_directory, path.name))
    model.config = config
    try:
        return stock.save_pretrained(model, save_directory, *args, **kwargs)
    finally:
        model.config = own


@cache
def subclass(original: Any) -> Any:
    """Of a config or a model class. transformers looks tokenizers and losses up by its name."""
    fields = {"__module__": __name__}
    if not issubclass(original, nn.Module):
        return type(original.__name__, (SwiGLUConfig, original), fields)
    config_class = {"config_class": subclass(original.config_class)}
    return type(original.__name__, (SwiGLUModel, original), fields | config_class)


def __getattr__(name: str) -> Any:
    if not name[0].isupper():
        raise AttributeError(name)
    return subclass(getattr(transformers, name))


def stock_heads(config_class: Any, saved: str = "") -> dict[str, Any]:
    """Each AutoModel class that knows this config, and the class that it would build."""
    heads = {}
    for name, mapping in _auto_mappings().items():
        # A mapping may name a class that this release of transformers does not have.
        with suppress(ValueError, AttributeError, ImportError):
            if config_class in mapping:
                found = mapping[config_class]
                classes = found if isinstance(found, tuple | list) else [found]
                heads[name] = min(classes, key=lambda class_: class_.__name__ != saved)
    return heads


@cache
def _auto_mappings() -> dict[str, Any]:
    names = [name for name in dir(transformers) if name.startswith(("AutoModel", "AutoBackbone"))]
    return {name: getattr(getattr(transformers, name), "_model_mapping", ()) for name in names}
