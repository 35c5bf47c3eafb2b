"""Merge a peft adapter into its base, in a temporary folder that then stands for the two."""

import copy
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.composed_swiglu import watch_for_composition
from ffn_surgery.errors import SurgeryError, explained, writing
from ffn_surgery.models.load import Loader
from ffn_surgery.models.preprocessors import Preprocessors
from ffn_surgery.models.source import ADAPTER_CONFIG, Source
from ffn_surgery.models.weights import read_pickled
from ffn_surgery.runtime.progress import log

_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_LABELS = "classifier.weight", "classifier.out_proj.weight", "score.weight"
_PREFIX = "base_model.model."
_CURE = "Give --base the model that it was trained on. Or save what `merge_and_unload()` returns."


def merged(adapter: Source, base: Loader) -> Loader:
    log(f"Merging {adapter.name} into {base.source.name}")
    folder = Path(tempfile.mkdtemp(prefix="ffn_surgery."))
    source = Source(str(folder), None, adapter.trust_remote_code)
    weakref.finalize(source, shutil.rmtree, folder, ignore_errors=True)
    with explained(f"Cannot merge {adapter.name} into {base.source.name}", _CURE):
        model = _merged(adapter, base)
    with writing(folder):
        base.copy_all_but_weights(folder)
        # The tokenizer beside an adapter may have more words.
        Preprocessors(adapter, base.config).save(folder)
        base.copy_own_code(folder)
        model.to(base.weights.dtype).save_pretrained(folder)
    return Loader(source)


def _merged(adapter: Source, base: Loader) -> PreTrainedModel:
    import peft

    fields, weights = adapter.read_json(ADAPTER_CONFIG), _weights(adapter)
    model = _with_head(base, fields, weights)
    settings = peft.PeftConfig.from_peft_type(**fields)
    watch_for_composition()
    tuned = peft.get_peft_model(model, settings)
    unused = peft.set_peft_model_state_dict(tuned, dict(weights)).unexpected_keys
    if unused:
        raise SurgeryError(f"{base.source.name} has no place for the adapter's {unused[0]}.", _CURE)
    wanted = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    # Blocks that peft passed over, as it did before release 0.11.0, start as no change.
    slots = [spec["second"].lstrip("/") for spec in getattr(model, "swiglu_blocks", ())]
    for key in sorted(wanted.keys() - weights.keys()):
        if not any(f"{slot}.lora_" in key for slot in slots):
            raise SurgeryError(f"{adapter.name} lacks {key}.", _CURE)
    return tuned.merge_and_unload(safe_merge=True)


def _weights(adapter: Source) -> dict[str, Tensor]:
    if path := adapter.file("adapter_model.safetensors"):
        return load_file(path)
    if path := adapter.file("adapter_model.bin"):
        return read_pickled(path)
    raise SurgeryError(f"{adapter.name} has no adapter_model.safetensors.", "Copy it again.")


def _with_head(base: Loader, fields: dict[str, Any], weights: dict[str, Tensor]) -> PreTrainedModel:
    """An adapter's config records neither its classes nor its words, but its weights show both."""
    rows = {
        key.removeprefix(_PREFIX).replace(".base_layer", ""): len(tensor)
        for key, tensor in weights.items()
        if tensor.ndim
    }
    config = copy.deepcopy(base.config)
    if classes := next((rows[key] for key in _LABELS if key in rows), None):
        config.num_labels = classes
    head = base.classes.heads.get(_HEADS.get(fields.get("task_type") or "", ""), base.classes.model)
    model, fresh = base.with_head(head, config)
    if lost := sorted(key for key in fresh - rows.keys() if not key.endswith("bias")):
        raise SurgeryError(
            f"{lost[0]} was random when the adapter was trained, and neither it nor its base "
            "holds that.",
            "Save what `merge_and_unload()` returns, or name that layer in `modules_to_save`.",
        )
    table = model.get_input_embeddings()
    name = next((name for name, module in model.named_modules() if module is table), None)
    if isinstance(table, torch.nn.Embedding) and (words := rows.get(f"{name}.weight")):
        model.resize_token_embeddings(words, mean_resizing=False)
    return model
