"""SwiGLU blocks for a transformers model: `down(silu(gate(x)) * up(x))`.

ffn_surgery copies this file, as it is, into every model that it converts.
`config.swiglu` lists the MLPs to replace, and the mixins replace them as the model is built.
A block may have another gate of the GLU family (Shazeer, 2020) in place of silu.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

FORMAT_VERSION = 4
ARCHITECTURE_PREFIX = "SwiGLU"

# A stock class would build the old MLPs and fill them with random weights. It is sent to look
# for this file, which does not exist, so that its error message is the advice.
STOCK_LOADER_GUARD = (
    "this-SwiGLU-model-needs-an-AutoModel-class-and-trust_remote_code=True.safetensors"
)

# A path starts at the base model, which every head shares, unless it starts with this.
FROM_THE_TOP = "/"

GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": functional.silu,
    "geglu": partial(functional.gelu, approximate="tanh"),
    "reglu": functional.relu,
    "glu": Tensor.sigmoid,
    "bilinear": lambda z: z,
}

_ACTIVATION_HOMES = "transformers.activations", "torch.nn.modules.activation"
_IN_A_LAYER = re.compile(r"\.\d+\.")
_loading = ContextVar("loading", default=False)


class GatedProjection(nn.Module):
    """`silu(gate(x)) * up(x)`: it takes the place of an MLP's first linear and activation."""

    def __init__(
        self, features: int, width: int, bias: bool = True, gate: str = "swiglu", **factory: Any
    ) -> None:
        super().__init__()
        self.gate = gate
        self.gate_proj = nn.Linear(features, width, bias, **factory)
        self.up_proj = nn.Linear(features, width, bias, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return GATES[self.gate](self.gate_proj(x)) * self.up_proj(x)

    # Models reach for their first linear's weights, to initialise them or to read their dtype.
    @property
    def weight(self) -> Tensor:
        return self.gate_proj.weight

    @property
    def bias(self) -> Tensor | None:
        return self.gate_proj.bias


class SwiGLU(nn.Module):
    """The whole block. It keeps its input's shape and works on each position alone."""

    def __init__(
        self,
        features: int,
        width: int,
        bias: bool = True,
        down_bias: bool = True,
        gate: str = "swiglu",
        **factory: Any,
    ) -> None:
        super().__init__()
        self.gated = GatedProjection(features, width, bias, gate, **factory)
        self.down_proj = nn.Linear(width, features, down_bias, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gated(x))


def new_block(spec: Mapping[str, Any], **factory: Any) -> SwiGLU:
    shape = spec["features"], spec["width"], spec["bias"], spec["down_bias"]
    return SwiGLU(*shape, spec.get("gate", "swiglu"), **factory)


def _start(model: Any, path: str) -> tuple[Any, list[str]]:
    root = model if path.startswith(FROM_THE_TOP) else model.base_model
    return root, path.removeprefix(FROM_THE_TOP).split(".")


def module_at(model: nn.Module, path: str) -> Any:
    root, names = _start(model, path)
    return reduce(getattr, names, root)


def gated_slot(spec: Mapping[str, Any]) -> str:
    """The first linear's slot, unless one module holds both that and the activation."""
    return spec["activation" if spec["first"].startswith(spec["activation"] + ".") else "first"]


def graft(model: nn.Module, spec: Mapping[str, Any], block: SwiGLU | None = None) -> None:
    """Put a block (by default a new one) into the slots of the MLP that `spec` names.

    The MLP's own forward still runs, so its dropout, norms and residuals stay where they were.
    """
    if block is None:
        old = module_at(model, spec["first"]).weight
        block = new_block(spec, device=old.device, dtype=old.dtype)
    parts: dict[str, nn.Module] = {spec["activation"]: nn.Identity()}
    parts |= {gated_slot(spec): block.gated, spec["second"]: block.down_proj}
    for path, module in parts.items():
        root, (*parents, name) = _start(model, path)
        setattr(reduce(getattr, parents, root), name, module.train(model.training))


def _has(model: nn.Module, path: str) -> bool:
    try:
        return module_at(model, path) is not None
    except AttributeError:
        return False


def loaded_name(key: str, conversions: Iterable[Any]) -> str:
    """What transformers calls the weight that a file stores under `key`."""
    from transformers.core_model_loading import WeightRenaming

    for conversion in conversions:
        if isinstance(conversion, WeightRenaming):
            key = conversion.rename_source_key(key)[0]
    return key


def block_keys(spec: Mapping[str, Any]) -> list[str]:
    """The paths of a block's gate and down matrices."""
    return [f"{gated_slot(spec)}.gate_proj.weight", f"{spec['second']}.weight"]


def _renamed(model: Any, spec: Mapping[str, Any]) -> dict[str, Any]:
    """The paths to which the installed transformers sends this block's weights."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    conversions, base = get_model_conversion_mapping(model), f"{model.base_model_prefix}."

    def owner(key: str, ending: str) -> str:
        path = loaded_name(key.removeprefix(FROM_THE_TOP), conversions).removesuffix(ending)
        places = [FROM_THE_TOP + each for each in (path, path.removeprefix(base), base + path)]
        return next((place for place in places if _has(model, place)), places[0])

    gate_key, down_key = spec.get("stored_as") or block_keys(spec)
    slot, old_slot = owner(gate_key, ".gate_proj.weight"), gated_slot(spec)

    def moved_with_the_gate(path: str) -> str:
        steps = posixpath.relpath(*(f"/{each.replace('.', '/')}" for each in (path, old_slot)))
        moved = posixpath.normpath(posixpath.join(slot.replace(".", "/"), steps))
        return FROM_THE_TOP + moved[1:].replace("/", ".")

    paths = {part: moved_with_the_gate(spec[part]) for part in ("first", "activation")}
    return {**spec, **paths, "second": owner(down_key, ".weight")}


def _only_activation(model: nn.Module, first: str) -> str:
    """An activation has no weights, so transformers renames it without keeping a record."""
    parent = first.rpartition(".")[0]
    found = [
        name
        for name, child in module_at(model, parent).named_children()
        if type(child).__module__ in _ACTIVATION_HOMES
    ]
    if len(found) != 1:
        raise ValueError(
            f"This release of transformers has moved the activation that follows {first}. "
            "Install the release that report.json names, or convert the original again."
        )
    return f"{parent}.{found[0]}"


def located(model: nn.Module, spec: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The spec for a model that another release of transformers may have built.

    None if the model lacks that MLP: a head may have only some of the towers.
    """
    if not (_has(model, spec["first"]) and _has(model, spec["second"])):
        spec = _renamed(model, spec)
    if not _has(model, spec["first"]):
        return None
    if _has(model, spec["activation"]):
        return spec
    return {**spec, "activation": _only_activation(model, spec["first"])}


def _rename_as_the_original(model: Any) -> None:
    """transformers renames the weights of a subclass only if it is told to."""
    from transformers import conversion_mapping as mappings

    classes = type(model).__mro__
    original = classes[classes.index(SwiGLUModel) + 1]
    model_type = model.config.model_type
    for ours, theirs in ((type(model).__name__, original.__name__), (model_type, model_type)):
        mapping = mappings.get_checkpoint_conversion_mapping(theirs)
        if mapping and original.__module__.startswith("transformers."):
            mappings.register_checkpoint_conversion_mapping(ours, mapping, overwrite=True)


def _lost_weights(model: Any, info: Mapping[str, Any]) -> set[str]:
    """A new head or a resized embedding may start from random weights, but no block may.

    Nor may any part of a layer if the file has layers' weights left over: those were meant for it.
    """
    slots = [path for spec in model.swiglu_blocks for path in (gated_slot(spec), spec["second"])]
    needed = {weight for path in slots for weight in module_at(model, path).parameters()}
    if any(map(_IN_A_LAYER.search, info["unexpected_keys"])):
        body = model.base_model.named_parameters()
        needed |= {weight for key, weight in body if _IN_A_LAYER.search(key)}
    unloaded = {*info["missing_keys"], *(entry[0] for entry in info["mismatched_keys"])}
    return unloaded & {key for key, weight in model.named_parameters() if weight in needed}


class SwiGLUConfig:
    """Mixin for a config class: it keeps the guard up for all but the classes below."""

    @property
    def transformers_weights(self) -> str | None:
        return None if _loading.get() else STOCK_LOADER_GUARD

    @transformers_weights.setter
    def transformers_weights(self, value: str | None) -> None:
        """Ignore the stored value."""

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = super().to_dict()  # type: ignore[misc]
        fields["transformers_weights"] = STOCK_LOADER_GUARD
        # Runtimes that pick their own implementation by this name must not find one.
        fields["architectures"] = [
            ARCHITECTURE_PREFIX + name.removeprefix(ARCHITECTURE_PREFIX)
            for name in fields.get("architectures") or ()
        ]
        return fields


class SwiGLUModel:
    """Mixin for a model class: it grafts the blocks, and refuses to load without their weights."""

    config: Any
    swiglu_blocks: list[Mapping[str, Any]]

    def post_init(self: Any) -> None:
        if self.config.swiglu["format_version"] > FORMAT_VERSION:
            raise ValueError("This model's format is newer than this copy of modeling_swiglu.py.")
        _rename_as_the_original(self)
        specs = (located(self, spec) for spec in self.config.swiglu["blocks"])
        self.swiglu_blocks = [spec for spec in specs if spec]
        for spec in self.swiglu_blocks:
            graft(self, spec)
        super().post_init()  # type: ignore[misc]

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        token = _loading.set(True)
        try:
            load = super().from_pretrained  # type: ignore[misc]
            model, info = load(*args, output_loading_info=True, **kwargs)
        finally:
            _loading.reset(token)

        lost = _lost_weights(model, info)
        if ARCHITECTURE_PREFIX + cls.__name__ in (model.config.architectures or ()):
            lost.update(info["missing_keys"])
        if lost:
            raise OSError(f"This checkpoint lacks weights that the model needs: {sorted(lost)}")
        return (model, info) if output_loading_info else model
