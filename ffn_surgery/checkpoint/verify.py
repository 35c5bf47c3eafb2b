"""Prove that a folder which was just written loads as the model in memory."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.progress import log
from ffn_surgery.surgery.verify import outputs_agree, probe_outputs


def verify_saved(
    model: PreTrainedModel,
    folder: Path,
    auto: str | None,
    inputs: dict[str, Any],
    expected: list[Tensor],
) -> None:
    """Load it as a user would: through the `auto` class, or the stock class if that is None.

    The only code in the folder is ours, or code that the user trusted.
    """
    cure = f"Please report this. The unchecked files are in {folder}."

    def reload(dtype: torch.dtype) -> PreTrainedModel:
        with explained("The saved model does not load", cure):
            load = getattr(transformers, auto or type(model).__name__).from_pretrained
            return load(str(folder), trust_remote_code=auto is not None, dtype=dtype).eval()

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
    if model.dtype == torch.float16 and _overflows(reload(torch.float16), inputs):
        raise SurgeryError(
            "The model's activations overflow in float16, so it was not published.",
            f"Its weights are sound: `python -m ffn_surgery export {folder} OUT --dtype "
            "float32` saves them, given a new OUT.",
        )


def _overflows(model: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    """Some models clamp what has overflowed, so each linear layer is watched too."""
    finite: list[bool] = []

    def watch(module: nn.Module, args: Any, output: Any) -> None:
        finite.append(not isinstance(output, Tensor) or bool(output.isfinite().all()))

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_hook(watch))
        try:
            outputs = probe_outputs(model, inputs)
        except RuntimeError:
            log("This model does not run in float16 on a CPU, so it was not checked for overflow.")
            return False
    return not all(finite) or any(output.isnan().any() for output in outputs)
