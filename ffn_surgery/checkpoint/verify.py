"""Prove that a folder which was just written loads as the model in memory."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.checkpoint.mapped import load_through
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.forward import unmasked
from ffn_surgery.progress import log
from ffn_surgery.scratch import IN_MEMORY, Scratch
from ffn_surgery.surgery.linears import is_linear
from ffn_surgery.surgery.verify import outputs_agree, probe_outputs


def _cure(folder: Path) -> str:
    return f"Please report this. The unchecked files are in {folder}."


def verify_saved(
    model: PreTrainedModel,
    folder: Path,
    auto: str | None,
    inputs: dict[str, Any],
    expected: list[Tensor],
    scratch: Scratch = IN_MEMORY,
) -> None:
    """Load it as a user would: through the `auto` class, or the stock class if that is None.

    The only code in the folder is ours, or code that the user trusted.
    """
    cure = _cure(folder)

    def reload(dtype: torch.dtype) -> PreTrainedModel:
        with explained("The saved model does not load", cure):
            load = getattr(transformers, auto or type(model).__name__).from_pretrained
            load = partial(load, str(folder), trust_remote_code=auto is not None, dtype=dtype)
            return load_through(scratch, load)[0].eval()

    reloaded = reload(torch.float32)
    loaded, unsaved = reloaded.state_dict(), model._keys_to_ignore_on_save or ()
    for key, tensor in model.state_dict().items():
        if key not in unsaved and (
            key not in loaded or not torch.equal(loaded[key].to(tensor), tensor)
        ):
            raise SurgeryError(f"{key} changed in saving and reloading.", cure)
    if not outputs_agree(probe_outputs(reloaded, inputs), expected, tolerance=1e-4):
        raise SurgeryError("The saved model's outputs differ from those before saving.", cure)

    del reloaded, loaded
    if model.dtype == torch.float16 and _overflows(reload(torch.float16), inputs, expected):
        raise SurgeryError(
            "The model's activations overflow in float16, so it was not published.",
            f"Its weights are sound: `python -m ffn_surgery export {folder} OUT --dtype "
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
