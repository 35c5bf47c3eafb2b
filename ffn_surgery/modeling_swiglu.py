"""SwiGLU blocks for a transformers model: `down(silu(gate(x)) * up(x))`.

ffn_surgery copies this file, as it is, into every model that it converts.
`config.swiglu` lists the MLPs to replace, and the mixins replace them as the model is built.
A block may have another gate of the GLU family (Shazeer, 2020) in place of silu.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial, reduce
from importlib.util import find_spec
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
_PARTS = "first", "activation", "second"
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# transformers 4 does not, and optimum's exporter needs that release.
_RENAMES_WEIGHTS = bool(find_spec("transformers.conversion_mapping"))
_loading = ContextVar("loading", default=False)


class GatedProjection(nn.Module):
    """`silu(gate(x)) * up(x)`: it takes the place of an MLP's first linear and activation."""

    def __init__(
        self, features: int, width: int, bias: bool = True, gate: str = "swiglu", **factory: Any
    ) -> None:
        super().__init__()
        self.gate = gate
        # Where it was grafted. A copy of a layer takes this along.
        self.spec: Mapping[str, Any] = {}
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
    block.gated.spec = spec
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
    for conversion in conversions:
        from transformers.core_model_loading import WeightRenaming

        if isinstance(conversion, WeightRenaming):
            key = conversion.rename_source_key(key)[0]
    return key


def block_keys(spec: Mapping[str, Any]) -> list[str]:
    """The paths of a block's gate and down matrices."""
    return [f"{gated_slot(spec)}.gate_proj.weight", f"{spec['second']}.weight"]


def _renamed(model: Any, spec: Mapping[str, Any]) -> dict[str, Any]:
    """The paths to which the installed transformers sends this block's weights."""
    conversions, base = [], f"{model.base_model_prefix}."
    if _RENAMES_WEIGHTS:
        from transformers.conversion_mapping import get_model_conversion_mapping

        conversions = get_model_conversion_mapping(model)

    def owner(key: str, ending: str) -> str:
        path = loaded_name(key.removeprefix(FROM_THE_TOP), conversions).removesuffix(ending)
        places = [FROM_THE_TOP + each for each in (path, path.removeprefix(base), base + path)]
        return next((place for place in places if _has(model, place)), places[0])

    gate_key, down_key = spec.get("stored_as") or block_keys(spec)
    moved = _moved(spec, owner(gate_key, ".gate_proj.weight"))
    return {**moved, "second": owner(down_key, ".weight")}


def _moved(spec: Mapping[str, Any], slot: str) -> dict[str, Any]:
    """The spec of a block whose gate is now in this slot, with its other parts beside it."""
    old, new = (path.removeprefix(FROM_THE_TOP).split(".") for path in (gated_slot(spec), slot))

    def follow(path: str) -> str:
        steps = path.removeprefix(FROM_THE_TOP).split(".")
        shared = sum(steps[:count] == old[:count] for count in range(1, len(old) + 1))
        kept = new[: max(0, len(new) - len(old) + shared)]
        return FROM_THE_TOP * slot.startswith(FROM_THE_TOP) + ".".join(kept + steps[shared:])

    return {**spec, **{part: follow(spec[part]) for part in _PARTS}}


def present_blocks(model: Any) -> list[dict[str, Any]]:
    """The specs of the blocks that a model has now, wherever they came from."""
    base = "" if model.base_model is model else f"{model.base_model_prefix}."
    specs = []
    for name, module in model.named_modules():
        # Each converted model brings its own copy of the class.
        if type(module).__name__ == GatedProjection.__name__:
            if not hasattr(module, "spec"):
                raise ValueError(f"{name} is of an older model. Run `ffn_surgery export` on that.")
            path = _WRAPPERS.sub("", name)
            slot = path.removeprefix(base) if path.startswith(base) else FROM_THE_TOP + path
            specs.append(_moved(module.spec, slot))
    return specs


def described(model: Any, specs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What the config says of these blocks: where each is, under what names a file stores it, and
    how deep each stack is in which every layer has one.
    """
    keys = {weight: _WRAPPERS.sub("", key) for key, weight in model.named_parameters()}
    blocks, stacks = [], defaultdict(set)
    for spec in specs:
        weights = [module_at(model, path) for path in block_keys(spec)]
        names = [_stored_name(model, keys[each], each) for each in weights]
        blocks.append({**spec, "stored_as": names})
        for index in _IN_A_LAYER.finditer(spec["first"]):
            stacks[spec["first"][: index.start()]].add(index[0])
    depths = {stack: len(layers) for stack, layers in stacks.items()}
    return {"blocks": blocks, "depths": {s: n for s, n in depths.items() if n == _depth(model, s)}}


def _stored_name(model: Any, key: str, weight: Tensor) -> str:
    if not _RENAMES_WEIGHTS:
        return key
    from transformers.core_model_loading import revert_weight_conversion

    return str(min(revert_weight_conversion(model, {key: weight})))


def _depth(model: nn.Module, stack: str) -> int:
    return len(module_at(model, stack)._modules) if _has(model, stack) else 0


def _with_added_layers(model: Any) -> list[Mapping[str, Any]]:
    """A tool that repeats layers in the files changes only their number in the config."""
    specs = list(model.config.swiglu["blocks"])
    for stack, depth in model.config.swiglu.get("depths", {}).items():
        last = f"{stack}.{depth - 1}."
        specs += [
            {**spec, "stored_as": None}
            | {part: spec[part].replace(last, f"{stack}.{index}.", 1) for part in _PARTS}
            for index in range(depth, _depth(model, stack))
            for spec in specs
            if spec["first"].startswith(last)
        ]
    return specs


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
    """transformers renames the weights of a subclass only if it is told to. vLLM builds the base
    model alone, and asks for its head's renaming by the name in the config.
    """
    from transformers import conversion_mapping as mappings

    classes = type(model).__mro__
    original = classes[classes.index(SwiGLUModel) + 1]
    model_type = model.config.model_type
    names = {type(model).__name__: original.__name__, model_type: model_type}
    for saved in model.config.architectures or ():
        stock = saved.removeprefix(ARCHITECTURE_PREFIX)
        names[ARCHITECTURE_PREFIX + stock] = stock
    for ours, theirs in names.items():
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


def _new_cross_attention(model: Any, info: Mapping[str, Any]) -> set[str]:
    """A model that is made the decoder of another gets all of it afresh."""
    keys = {key for key, _ in model.named_parameters() if re.search("cross_?att", key)}
    is_new = getattr(model.config, "add_cross_attention", False) and keys <= {*info["missing_keys"]}
    return keys if is_new else set()


def _is_in_place(model: nn.Module, spec: Mapping[str, Any]) -> bool:
    path = f"{gated_slot(spec)}.spec"
    return _has(model, path) and module_at(model, path) == spec


def with_older_names(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A config's fields. transformers 4 would pass `rope_parameters` over, and use its defaults."""
    fields = {
        key: with_older_names(value) if isinstance(value, dict) and "model_type" in value else value
        for key, value in fields.items()
    }
    if "rope_theta" not in (rope := fields.get("rope_parameters") or {}):
        return fields
    older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if fields.get("model_type") in ("gpt_neox", "gpt_neox_japanese"):
        older = {
            "rotary_emb_base": rope["rope_theta"],
            "rotary_pct": older.get("partial_rotary_factor", 1),
        }
    is_scaled = rope.get("rope_type", "default") != "default"
    return fields | older | ({"rope_scaling": rope} if is_scaled else {})


class SwiGLUConfig:
    """Mixin for a config class: it keeps the guard up for all but the classes below."""

    @property
    def transformers_weights(self) -> str | None:
        return None if _loading.get() else STOCK_LOADER_GUARD

    @transformers_weights.setter
    def transformers_weights(self, value: str | None) -> None:
        """Ignore the stored value."""

    def to_dict(self) -> dict[str, Any]:
        fields = with_older_names(super().to_dict())  # type: ignore[misc]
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
        if _RENAMES_WEIGHTS:
            _rename_as_the_original(self)
        specs = (located(self, spec) for spec in _with_added_layers(self))
        self.swiglu_blocks = [spec for spec in specs if spec]
        for spec in self.swiglu_blocks:
            graft(self, spec)
        super().post_init()  # type: ignore[misc]

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Layers may have been dropped, repeated or moved since the config was read."""
        present, recorded = present_blocks(self), self.swiglu_blocks
        if len(present) != len(recorded) or not all(_is_in_place(self, s) for s in recorded):
            self.config.swiglu = self.config.swiglu | described(self, present)
            self.swiglu_blocks = present
        return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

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
            lost.update({*info["missing_keys"]} - _new_cross_attention(model, info))
        if lost:
            raise OSError(f"This checkpoint lacks weights that the model needs: {sorted(lost)}")
        return (model, info) if output_loading_info else model
