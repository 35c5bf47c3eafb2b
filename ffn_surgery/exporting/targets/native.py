"""A format in which stock transformers can express the result, so no custom code is needed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.targets.custom import Target, Unfit, load_padded
from ffn_surgery.models.classes import Classes, is_stock
from ffn_surgery.models.load import Loader
from ffn_surgery.models.streaming import placed
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.surgery.plan import LEFT_OUT
from ffn_surgery.surgery.site import Plan, Site
from ffn_surgery.surgery.verify import outputs_agree, probe_outputs
from ffn_surgery.surgery.width import TOLERANCE, rounded_up

NO_CLASS = "stock transformers has no such class for it"


# What a config says of its own class and folder.
_STALE = (
    "model_type",
    "architectures",
    "auto_map",
    "_name_or_path",
    "swiglu",
    "transformers_weights",
)

type State = dict[str, Tensor]


@dataclass(frozen=True)
class Native(Target):
    """`settings` changes the config, given the gate, or raises Unfit. `classes` renames the model's
    class, and `names` are those of gate, up and down.
    """

    model_types: tuple[str, ...]
    settings: Callable[[Any, str], dict[str, Any]] = lambda config, gate: {}
    width_setting: str = "intermediate_size"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    classes: tuple[str, str] = ("", "")
    gates: tuple[str, ...] = ("swiglu",)
    # These become another family of model, so `--format auto` leaves them as they are.
    folded_types: tuple[str, ...] = ()
    has_code = False

    def class_name(self, name: str, config: Any) -> str:
        return name.replace(*self.classes)

    def fields(self, config: Any, gate: str) -> dict[str, Any]:
        """The new config's, but for the width."""
        return config.to_dict() | self.settings(config, gate)

    def width_fields(self, config: Any, width: int) -> dict[str, Any]:
        return {self.width_setting: width}

    def fitted_width(self, site: Site) -> int:
        return site.width

    def stored_width(self, config: Any, width: int, multiple: int) -> int:
        return rounded_up(width, multiple)

    def weights(self, state: State, prefix: str, config: Any, native: PreTrainedModel) -> State:
        """`state` has the original's names, but for gate, up and down. It may be used up."""
        return state

    def suits(self, model_type: str, may_fold: bool) -> bool:
        return model_type in self.model_types or (may_fold and model_type in self.folded_types)

    def plan(self, plan: Plan, loader: Loader) -> Plan:
        wanted = plan.sites[0]
        plan = plan.with_widths([self.fitted_width(site) for site in plan.sites])
        count, width = self.written(plan, loader).parameters_after, plan.sites[0].width
        if width != wanted.width and abs(width / wanted.exact_width - 1) > TOLERANCE:
            raise Unfit("the width that the format fixes is not the one planned")
        return plan.model_copy(update={"parameters_after": count})

    def written(self, plan: Plan, loader: Loader, multiple: int = 1) -> Plan:
        """One width serves all the blocks, so narrower ones are padded."""
        if not is_stock(loader.classes.model):
            raise Unfit(NO_CLASS)
        if any(item.reason == LEFT_OUT for item in plan.skipped):
            raise Unfit("only some of its MLPs are converted")
        if (gate := plan.sites[0].gate) not in self.gates:
            raise Unfit(f"that class has no {gate} gate")
        width = self.stored_width(loader.config, max(site.width for site in plan.sites), multiple)
        plan = plan.with_widths([width] * len(plan.sites))
        empty = self._empty(loader.skeleton, plan.sites[0])
        return plan.model_copy(update={"parameters_after": empty.num_parameters()})

    def finish(self, config: dict[str, Any], plan: Plan, classes: Classes, folder: Path) -> None:
        config.pop("auto_map", None)
        config["swiglu"]["native"] = plan.format

    def _empty(self, model: PreTrainedModel, site: Site) -> PreTrainedModel:
        name, config = type(model).__name__, model.config
        if is_native(config):
            fields = config.to_dict()
        else:
            name, fields = self.class_name(name, config), self.fields(config, site.gate)
        if (class_ := getattr(transformers, name, None)) is None:
            raise Unfit(NO_CLASS)
        fields = {k: v for k, v in fields.items() if k not in _STALE}
        fields |= self.width_fields(config, site.width)
        with init_empty_weights(include_buffers=False):
            empty = class_._from_config(class_.config_class(**fields), dtype=torch.float32)
        empty.tie_weights()
        return empty

    @torch.no_grad()
    def model(
        self, model: PreTrainedModel, plan: Plan, inputs: dict[str, Any], dtypes: Dtypes
    ) -> PreTrainedModel:
        """As a stock class, checked to compute the same."""
        native, state = self._empty(model, plan.sites[0]), dict(model.state_dict(keep_vars=True))
        if not is_native(model.config):
            prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
            state = self.weights(self._renamed(state, prefix, plan), prefix, model.config, native)
        load_padded(native, state, dtypes)
        placed(native.requires_grad_(False).eval(), model.device)
        if model.can_generate():
            native.generation_config = model.generation_config
        if not outputs_agree(probe_outputs(native, inputs), probe_outputs(model, inputs), 2e-3):
            raise SurgeryError(
                f"The model's outputs change in the {plan.format} format.", "Give --format custom."
            )
        return native

    def _renamed(self, state: State, prefix: str, plan: Plan) -> State:
        for site in plan.sites:
            parent = prefix + site.first.rpartition(".")[0]
            old_names = f"{site.first}.gate_proj", f"{site.first}.up_proj", site.second
            for kind in ("weight", "bias"):
                moved = [state.pop(f"{prefix}{old}.{kind}", None) for old in old_names]
                for name, tensor in zip(self.names, moved, strict=True):
                    state |= {} if tensor is None else {f"{parent}.{name}.{kind}": tensor}
        return state


def is_native(config: Any) -> bool:
    return "native" in getattr(config, "swiglu", {})
