"""Write a converted model and its reports where OUT is staged, and check what was written."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from ffn_surgery import modeling_swiglu
from ffn_surgery.config import SHARD_SIZE
from ffn_surgery.errors import SurgeryError, writing
from ffn_surgery.exporting.output import Output
from ffn_surgery.exporting.record import for_the_config
from ffn_surgery.exporting.targets import TARGETS
from ffn_surgery.exporting.verify import Saved, require_no_overflow, verify_saved, verify_spare
from ffn_surgery.models.classes import is_stock
from ffn_surgery.models.load import Loader, first_not_finite
from ffn_surgery.models.names import as_stored, name_blocks
from ffn_surgery.report.card import CARD_NAME, card
from ffn_surgery.report.page import PAGE_NAME, page
from ffn_surgery.report.schema import REPORT_NAME, Report
from ffn_surgery.runtime.offload import IN_MEMORY, Offload
from ffn_surgery.runtime.precision import Dtypes, round_to
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.site import Plan
from ffn_surgery.surgery.verify import probe_outputs

_SMALL_SHARD = "500MB"
_WIDER = "Use bfloat16 or float32, which have a wider range than float16."


def save(
    model: PreTrainedModel,
    loader: Loader,
    report: Report,
    dtypes: Dtypes,
    output: Output,
    shard_size: str = SHARD_SIZE,
    offload: Offload = IN_MEMORY,
) -> Report:
    """The report as it was written. `model` is float32, and is left on the CPU in its `dtypes`.

    A control is saved as what it is.
    """
    log(f"Saving and checking {output.folder}")
    store = offload.weight_store()
    store.take_weights(model, lambda _: torch.float32)
    round_to(model.cpu().eval(), dtypes)
    if broken := first_not_finite(model.named_parameters()):
        dtype = dtypes.of(model.get_parameter(broken))
        raise SurgeryError(f"{broken} is not finite in {dtype}; nothing was saved.", _WIDER)
    expected = probe_outputs(model, loader.probe.inputs)
    store.take_weights(model, dtypes.of)

    plan = None if report.is_control else report.plan
    shutil.rmtree(staging := output.staging, ignore_errors=True)
    output.require_space(report.plan.parameters_after * dtypes.usual.itemsize)
    with writing(staging):
        # A shard is in memory while it is written.
        shard_size = _SMALL_SHARD if offload.holds_weights else shard_size
        _write(model, loader, plan, dtypes, staging, shard_size)
    # safetensors writes through a temporary file, which only its owner may read.
    for path in staging.rglob("*.safetensors"):
        shutil.copymode(staging / "config.json", path)
    auto = loader.classes.autos[0] if _has_code(loader, plan) else None
    saved = Saved(model, staging, auto, loader.probe.inputs, expected, offload)
    report = report.written_as(verify_saved(saved))
    if auto:
        verify_spare(as_stored(model, loader.spare_weights), staging)
    with writing(staging):
        _write_reports(report, staging)
    require_no_overflow(saved)
    return report


def _write_reports(report: Report, folder: Path) -> None:
    if not report.is_control:
        config = json.loads((folder / "config.json").read_bytes())
        config["swiglu"]["record"] = for_the_config(report)
        _write_config(config, folder)
    report.write(folder / REPORT_NAME)
    (folder / CARD_NAME).write_text(card(report), encoding="utf-8")
    (folder / PAGE_NAME).write_text(page(report), encoding="utf-8")


def _has_code(loader: Loader, plan: Plan | None) -> bool:
    return TARGETS[plan.format].has_code if plan else not is_stock(loader.classes.model)


def _write(
    model: PreTrainedModel,
    loader: Loader,
    plan: Plan | None,
    dtypes: Dtypes,
    folder: Path,
    shard_size: str,
) -> None:
    custom = _has_code(loader, plan)
    if loader.source.is_grafted and loader.source.config["swiglu"]["format_version"] < 4:
        # It was stored under its modules' names. This makes transformers use the published ones.
        model._weight_conversions = None
    blocks = name_blocks(model, [site.spec() for site in plan.sites]) if plan and custom else {}
    # Old checkpoints hold sampling flags without do_sample. They load, but would not save.
    settings = model.generation_config if model.can_generate() else None
    if settings:
        model.generation_config = transformers.GenerationConfig()
    state = (loader.spare_weights if custom else {}) | model.state_dict(keep_vars=True)
    for key, tensor in state.items():
        if tensor.is_floating_point() and not isinstance(tensor, nn.Parameter):
            # Buffers and other heads' weights. Only the latter are rounded on request.
            asked = dtypes.usual if dtypes.are_imposed and key in loader.spare_weights else None
            state[key] = tensor.to(asked or loader.stored_dtype(key) or tensor.dtype)
    state = {key: tensor.detach() for key, tensor in state.items()}
    model.save_pretrained(folder, state_dict=state, max_shard_size=shard_size.upper())
    if settings:
        model.generation_config = settings
        settings.to_json_file(folder / "generation_config.json", use_diff=True)
    loader.copy_all_but_weights(folder)
    if custom:
        loader.copy_own_code(folder)
    # transformers takes the first weight's, and loads them all in it unless it is told otherwise.
    declared = loader.config.dtype
    is_mixed = dtypes.others and declared in (dtypes.usual, *dtypes.others.values())
    # transformers leaves the folder that each part of a composite model was loaded from.
    config = json.loads(
        (folder / "config.json").read_bytes(),
        object_hook=lambda part: {key: part[key] for key in part if key != "_name_or_path"},
    )
    config["dtype"] = str(declared if is_mixed else model.dtype).removeprefix("torch.")
    if plan:
        config["swiglu"] = {"format_version": modeling_swiglu.FORMAT_VERSION} | blocks
        TARGETS[plan.format].finish(config, plan, loader.classes, folder)
    _write_config(modeling_swiglu.with_older_names(config), folder)


def _write_config(config: dict[str, Any], folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
