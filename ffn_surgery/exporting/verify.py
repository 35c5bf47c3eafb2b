"""Prove that a folder which was just written loads as the model in memory."""

import json
import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.models.linears import is_linear
from ffn_surgery.models.load import weights_sha256
from ffn_surgery.models.mapped import load_through
from ffn_surgery.runtime.forward import unmasked
from ffn_surgery.runtime.offload import Offload
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.verify import outputs_agree, probe_outputs


def _cure(folder: Path) -> str:
    return f"Please report this. The unchecked files are in {folder}."


@dataclass(frozen=True)
class Saved:
    """A folder, and the model that it was written from, which gave `expected` for `inputs`."""

    model: PreTrainedModel
    folder: Path
    auto: str | None
    inputs: dict[str, Any]
    expected: list[Tensor]
    offload: Offload

    def reloaded(self, dtype: torch.dtype) -> PreTrainedModel:
        """As a user would: through the `auto` class, or the stock class if that is None.

        The only code in the folder is ours, or code that the user trusted.
        """
        with explained("The saved model does not load", _cure(self.folder)):
            load = getattr(transformers, self.auto or type(self.model).__name__).from_pretrained
            load = partial(load, str(self.folder), trust_remote_code=bool(self.auto), dtype=dtype)
            return load_through(self.offload, load)[0].eval()


def verify_saved(saved: Saved) -> str:
    """The hash that the folder's weights have once they are loaded."""
    reloaded, cure = saved.reloaded(torch.float32), _cure(saved.folder)
    loaded, unsaved = reloaded.state_dict(), saved.model._keys_to_ignore_on_save or ()
    for key, tensor in saved.model.state_dict().items():
        if key not in unsaved and (
            key not in loaded or not torch.equal(loaded[key].to(tensor), tensor)
        ):
            raise SurgeryError(f"{key} changed in saving and reloading.", cure)
    if not outputs_agree(probe_outputs(reloaded, saved.inputs), saved.expected, tolerance=1e-4):
        raise SurgeryError("The saved model's outputs differ from those before saving.", cure)
    return weights_sha256(reloaded)


def require_no_overflow(saved: Saved) -> None:
    is_half = json.loads((saved.folder / "config.json").read_bytes())["dtype"] == "float16"
    if is_half and _overflows(saved.reloaded(torch.float16), saved.inputs, saved.expected):
        raise SurgeryError(
            "The model's activations overflow in float16, so it was not published.",
            f"Its weights are sound: `python -m ffn_surgery export {saved.folder} OUT --dtype "
            "float32` saves them, given a new OUT.",
        )


def verify_spare(spare: dict[str, Tensor], folder: Path) -> None:
    """Other heads' weights are in no model that `verify_saved` loads, so the files are read."""
    unseen = dict(spare)
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in {*file.keys()} & spare.keys():
                if torch.equal(stored := file.get_tensor(key), spare[key].to(stored)):
                    del unseen[key]
    if unseen:
        raise SurgeryError(f"{min(unseen)} was lost or changed in saving.", _cure(folder))


def _overflows(model: PreTrainedModel, inputs: dict[str, Any], expected: list[Tensor]) -> bool:
    """Some models clamp what has overflowed, so each linear layer is watched too."""
    finite: list[bool] = []

    def watch(module: nn.Module, args: Any, output: Any) -> None:
        finite.append(not isinstance(output, Tensor) or bool(output.isfinite().all()))

    with ExitStack() as stack:
        for module in model.modules():
            if is_linear(module):
                stack.enter_context(module.register_forward_hook(watch))
        try:
            outputs = probe_outputs(model, inputs)
        except RuntimeError as error:
            if not re.search(r"\bHalf\b|\bdtype\b", str(error)):
                raise
            log("This model does not run in float16 on a CPU, so it was not checked for overflow.")
            return False
    return not all(finite) or not all(
        (unmasked(new.float(), old).isfinite() if new.shape == old.shape else ~new.isnan()).all()
        for new, old in zip(outputs, expected, strict=False)
    )
