"""The format that any model can have: its own classes, with code that grafts the blocks."""

import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ffn_surgery import composed_swiglu, modeling_swiglu
from ffn_surgery.models.classes import CLASSES_MODULE, Classes
from ffn_surgery.models.load import Loader
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.surgery.site import Plan


class Unfit(Exception):
    """A plan that a target cannot express. The message is the reason."""


class Target:
    """The custom format. Any other changes what it does otherwise."""

    # Whether `--format auto` may choose it.
    automatic = True
    has_code = True

    def suits(self, model_type: str) -> bool:
        return True

    def plan(self, plan: Plan, loader: Loader) -> Plan:
        """With the widths and the number of parameters that it would have."""
        return plan

    def model(
        self, model: PreTrainedModel, plan: Plan, inputs: dict[str, Any], dtypes: Dtypes
    ) -> PreTrainedModel:
        """What to save, given the grafted model."""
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
