"""The format that any model can have: its own classes, with code that grafts the blocks."""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery import composed_swiglu, modeling_swiglu
from ffn_surgery.modeling_swiglu import gated_slot, graft, module_at, new_block, present_blocks
from ffn_surgery.models.classes import CLASSES_MODULE, Classes
from ffn_surgery.models.load import Loader
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.surgery.site import Plan
from ffn_surgery.surgery.width import rounded_up


class Unfit(Exception):
    """A plan that a target cannot express. The message is the reason."""


def load_padded(empty: nn.Module, state: dict[str, Tensor], dtypes: Dtypes) -> None:
    """Give a module these weights, with zeros at the ends of any that it needs larger."""
    for key, wanted in empty.state_dict().items():
        if key in state and (old := state[key]).shape != wanted.shape:
            state[key] = nn.Parameter(old.new_zeros(wanted.shape), requires_grad=False)
            state[key][tuple(map(slice, old.shape))] = old
            dtypes.assign(state[key], dtypes.of(old))
    empty.load_state_dict(state, assign=True)


class Target:
    """The custom format. Any other changes what it does otherwise."""

    has_code = True
    has_any_width = True

    def suits(self, model_type: str, may_fold: bool) -> bool:
        return True

    def spare_units(self, config: Any) -> int:
        """How many it stores beyond those that were fitted."""
        return 0

    def plan(self, plan: Plan, loader: Loader) -> Plan:
        """With the widths to fit, and the number of parameters that it would have."""
        return plan

    def written(self, plan: Plan, loader: Loader, multiple: int = 1) -> Plan:
        """With the widths to store: dead units make each divide by `multiple`."""
        return plan.with_widths([rounded_up(site.width, multiple) for site in plan.sites])

    def model(
        self, model: PreTrainedModel, plan: Plan, inputs: dict[str, Any], dtypes: Dtypes
    ) -> PreTrainedModel:
        """What to save, given the model and the plan as it will be `written`."""
        for site in plan.sites:
            gated, down = (
                module_at(model, path) for path in (gated_slot(site.spec()), site.second)
            )
            if down.in_features < site.width:
                block = new_block(site.spec(), device="meta")
                for old, new in ((gated, block.gated), (down, block.down_proj)):
                    load_padded(new, dict(old.named_parameters()), dtypes)
                graft(model, site.spec(), block.requires_grad_(False))
                model.swiglu_blocks = present_blocks(model)
        return model

    def finish(self, config: dict[str, Any], plan: Plan, classes: Classes, folder: Path) -> None:
        """Add to a saved model's config, and write any further files."""
        for path in composed_swiglu.FILES:
            shutil.copyfile(path, folder / path.name)
        (folder / f"{CLASSES_MODULE}.py").write_text(classes.declarations(), encoding="utf-8")
        config["swiglu"]["own_code"] = classes.own_code
        config["architectures"] = [modeling_swiglu.ARCHITECTURE_PREFIX + classes.model.__name__]
        config["auto_map"] = classes.auto_map()
        config["transformers_weights"] = modeling_swiglu.STOCK_LOADER_GUARD
