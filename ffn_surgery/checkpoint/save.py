"""Write a converted model, then prove that what was written loads as that model."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from ffn_surgery import modeling_swiglu
from ffn_surgery.checkpoint.classes import CLASSES_MODULE, is_stock
from ffn_surgery.checkpoint.load import Loader, first_not_finite
from ffn_surgery.checkpoint.output import Output
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.precision import round_to
from ffn_surgery.progress import log
from ffn_surgery.report.schema import Report
from ffn_surgery.surgery.probe import probe_inputs
from ffn_surgery.surgery.site import Site
from ffn_surgery.surgery.verify import agree

_WIDER = "Use bfloat16 or float32, which have a wider range than float16."


def save(
    model: PreTrainedModel,
    loader: Loader,
    report: Report,
    dtype: torch.dtype,
    output: Output,
    local_original: Path | None,
) -> None:
    """Stage, verify and publish. `model` is float32, and is left on the CPU in `dtype`."""
    log(f"Saving and checking {output.folder}")
    round_to(model.cpu().eval(), dtype)
    if broken := first_not_finite(model):
        raise SurgeryError(f"{broken} is not finite in {dtype}; nothing was saved.", _WIDER)
    expected = _probe_output(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)

    shutil.rmtree(output.staging, ignore_errors=True)
    with explained(f"Cannot write {output.staging}", "Check the free space on that disk."):
        _write(model, loader, report.plan.sites, output.staging)
        report.write(output.staging)
    _verify(model, loader, expected, output.staging)
    output.publish(local_original)


def _probe_output(model: PreTrainedModel) -> Tensor:
    with torch.no_grad():
        return model(**probe_inputs(model))[0]


def _write(model: PreTrainedModel, loader: Loader, sites: Sequence[Site], folder: Path) -> None:
    classes = loader.classes
    # Old checkpoints hold sampling flags without do_sample. They load, but would not save.
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    model.save_pretrained(folder, save_original_format=False, max_shard_size="5GB")
    model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json", use_diff=True)
    if is_stock(type(loader.tokenizer)):
        # It would point at code that was not used, and is not copied.
        loader.tokenizer.init_kwargs.pop("auto_map", None)
    loader.tokenizer.save_pretrained(folder)
    for path in loader.source.licence_files:
        shutil.copyfile(path, folder / path.name)

    for class_ in {classes.config, *classes.heads.values()}:
        if not is_stock(class_):
            custom_object_save(class_, folder)
    shutil.copyfile(modeling_swiglu.__file__, folder / "modeling_swiglu.py")
    (folder / f"{CLASSES_MODULE}.py").write_text(classes.declarations(), encoding="utf-8")

    config = json.loads((folder / "config.json").read_bytes())
    config["architectures"] = [modeling_swiglu.ARCHITECTURE_PREFIX + classes.model.__name__]
    config["auto_map"] = classes.auto_map()
    config["transformers_weights"] = modeling_swiglu.STOCK_LOADER_GUARD
    config["swiglu"] = {
        "format_version": modeling_swiglu.FORMAT_VERSION,
        "own_code": classes.own_code,
        "blocks": [site.spec() for site in sites],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _verify(model: nn.Module, loader: Loader, expected: Tensor, folder: Path) -> None:
    """Load the folder as a user would. The only code in it is ours, or code the user trusted."""
    cure = f"Please report this. The unchecked files are in {folder}."
    heads = loader.classes.heads
    auto = next(name for name in heads if heads[name] is loader.classes.model)

    def reload(dtype: object) -> PreTrainedModel:
        with explained("The saved model does not load", cure):
            load = getattr(transformers, auto).from_pretrained
            return load(folder, trust_remote_code=True, dtype=dtype)

    reloaded = reload(torch.float32)
    in_memory, loaded = model.state_dict(), reloaded.state_dict()
    for shard in folder.glob("*.safetensors"):
        for key, stored in load_file(shard).items():
            copies = in_memory.get(key), loaded.get(key)
            if any(copy is None or not torch.equal(copy.to(stored), stored) for copy in copies):
                raise SurgeryError(f"{key} changed in saving and reloading.", cure)
    if not agree(_probe_output(reloaded), expected, tolerance=1e-4):
        raise SurgeryError("The saved model's outputs differ from those before saving.", cure)

    del reloaded, loaded
    half = next(model.parameters()).dtype == torch.float16
    if half and not _probe_output(reload(torch.float16)).isfinite().all():
        raise SurgeryError(
            "The model's activations overflow in float16, so it was not published.",
            f"Its weights are sound: `python -m ffn_surgery export {folder} OUT --dtype "
            "float32` saves them, given a new OUT.",
        )
