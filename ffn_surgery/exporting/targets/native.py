"""A format in which stock transformers can express the result, so no custom code is needed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.targets.custom import Target, Unfit
from ffn_surgery.models.classes import Classes, is_stock
from ffn_surgery.models.load import Loader
from ffn_surgery.models.streaming import placed
from ffn_surgery.runtime.precision import Dtypes, round_to
from ffn_surgery.surgery.plan import LEFT_OUT
from ffn_surgery.surgery.site import Plan, Site
from ffn_surgery.surgery.verify import outputs_agree, probe_outputs
from ffn_surgery.surgery.width import TOLERANCE

NO_CLASS = "stock transformers has no such class for it"


@dataclass(frozen=True)
class Native(Target):
    """`settings` changes the config, given a site, or raises Unfit. `classes` renames the model's
    class, `names` are those of gate, up and down, and `weights` makes any other change to them.
    """

    model_types: tuple[str, ...]
    settings: Callable[[Any, Site], dict[str, Any]]
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    classes: tuple[str, str] = ("", "")
    width: Callable[[Site], int] = lambda site: site.width
    gates: tuple[str, ...] = ("swiglu",)
    weights: Callable[[dict[str, Tensor], str, Any], dict[str, Tensor]] = lambda state, *_: state
    automatic: bool = True
    has_code = False

    def suits(self, model_type: str) -> bool:
        return model_type in self.model_types

    def plan(self, plan: Plan, loader: Loader) -> Plan:
        sites, wanted = tuple(s.with_width(self.width(s)) for s in plan.sites), plan.sites[0]
        if not is_stock(loader.classes.model) or self._class(loader.skeleton) is None:
            raise Unfit(NO_CLASS)
        if any(item.reason == LEFT_OUT for item in plan.skipped):
            raise Unfit("only some of its MLPs are converted")
        if wanted.gate not in self.gates:
            raise Unfit(f"that class has no {wanted.gate} gate")
        if (width := sites[0].width) != wanted.width and (
            abs(width / wanted.exact_width - 1) > TOLERANCE
        ):
            raise Unfit("the width that the format fixes is not the one planned")
        count = self._empty(loader.skeleton, sites[0]).num_parameters()
        return plan.model_copy(update={"sites": sites, "parameters_after": count})

    def finish(self, config: dict[str, Any], plan: Plan, classes: Classes, folder: Path) -> None:
        config.pop("auto_map", None)
        config["swiglu"]["native"] = plan.format

    def _class(self, model: nn.Module) -> Any:
        return getattr(transformers, type(model).__name__.replace(*self.classes), None)

    def _empty(self, model: PreTrainedModel, site: Site) -> PreTrainedModel:
        class_ = self._class(model)
        fields = model.config.to_dict() | self.settings(model.config, site)
        for stale in ("model_type", "architectures", "auto_map", "_name_or_path"):
            fields.pop(stale, None)
        with init_empty_weights(include_buffers=False):
            empty = class_._from_config(class_.config_class(**fields), dtype=torch.float32)
        empty.tie_weights()
        return empty

    @torch.no_grad()
    def model(
        self, model: PreTrainedModel, plan: Plan, inputs: dict[str, Any], dtypes: Dtypes
    ) -> PreTrainedModel:
        """As a stock class, checked to compute the same."""

        def fused(gate: Tensor, up: Tensor) -> Tensor:
            dtypes.assign(both := nn.Parameter(torch.cat([gate, up]), False), dtypes.of(gate))
            return both

        native = self._empty(model, plan.sites[0])
        native_keys = native.state_dict().keys()
        state = dict(model.state_dict(keep_vars=True))
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        for site in plan.sites:
            parent = prefix + site.first.rpartition(".")[0]
            old_names = f"{site.first}.gate_proj", f"{site.first}.up_proj", site.second
            for kind in ("weight", "bias"):
                moved = [state.pop(f"{prefix}{old}.{kind}", None) for old in old_names]
                names: tuple[str, ...] = self.names
                # Older releases keep DINOv2's gate and up in one matrix.
                if f"{parent}.weights_in.{kind}" in native_keys:
                    names, moved = ("weights_in", "weights_out"), [fused(*moved[:2]), moved[2]]
                for name, tensor in zip(names, moved, strict=True):
                    state |= {} if tensor is None else {f"{parent}.{name}.{kind}": tensor}
        native.load_state_dict(self.weights(state, prefix, model.config), assign=True)
        placed(native.requires_grad_(False).eval(), model.device)
        if model.can_generate():
            native.generation_config = model.generation_config
        if not outputs_agree(probe_outputs(native, inputs), probe_outputs(model, inputs), 2e-3):
            raise SurgeryError(
                f"The model's outputs change in the {plan.format} format.", "Give --format custom."
            )
        round_to(native, dtypes)
        return native
