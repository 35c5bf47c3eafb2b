"""The folder `ctranslate2`: that library's own loader reads the model, whose layers are gated.

The result is run there and compared, since a setting that it ignores raises no error.
"""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.modeling_swiglu import GatedProjection
from ffn_surgery.models.load import Loader
from ffn_surgery.surgery.plan import LEFT_OUT
from ffn_surgery.surgery.site import Plan
from ffn_surgery.surgery.verify import agree

NAME = "ctranslate2"
_GATES = {"swiglu": "SWISH", "geglu": "GELUTanh", "reglu": "RELU"}
_CURE = "Leave out --format. docs/runtimes.md has the routes for each family."
_TEXT = "The old town lies on the north bank of the river, and most of its houses are of stone."


def _reader_of(config: Any) -> Any:
    from ctranslate2.converters.transformers import _MODEL_LOADERS

    return copy.copy(_MODEL_LOADERS.get(type(config).__name__))


def needs(plan: Plan, loader: Loader) -> tuple[str, int]:
    obstacle = None
    if not _reader_of(loader.config):
        obstacle = "it has no loader for that family"
    elif "input_ids" not in loader.probe.inputs:
        obstacle = "its speech encoders have a fixed activation, and would answer wrongly"
    elif any(item.reason == LEFT_OUT for item in plan.skipped):
        obstacle = "its layers are all gated or none is"
    elif plan.sites[0].gate not in _GATES:
        obstacle = f"it has no {plan.sites[0].gate} gate"
    if obstacle:
        raise SurgeryError(f"CTranslate2 cannot run this {plan.architecture}: {obstacle}.", _CURE)
    return plan.format, 1


@torch.no_grad()
def write(model: PreTrainedModel, folder: Path) -> None:
    reader = _reader_of(model.config)
    with explained(f"CTranslate2 cannot read this {type(model).__name__}", _CURE):
        # The only code in the folder is ours, or code that the user trusted.
        how: dict[str, Any] = {"trust_remote_code": True}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **how)
        if reader.architecture_name != type(model).__name__:
            model = transformers.AutoModel.from_pretrained(folder, **how)
        dtype, model = str(model.dtype).removeprefix("torch."), model.float().eval()
        ids = tokenizer(_TEXT, return_tensors="pt").input_ids
        ids = ids[:, : getattr(model.config, "max_position_embeddings", None)]
        expected = _our_outputs(model, ids)
        spec = _gated_spec(reader, model, tokenizer)
        spec.validate()
        spec.optimize(quantization=dtype)
        (folder / NAME).mkdir()
        spec.save(str(folder / NAME))
        theirs = _their_outputs(model, ids, tokenizer, str(folder / NAME))
    if not agree(theirs, expected, 2e-3):
        raise SurgeryError("CTranslate2 loads this model, but its outputs are not ours.", _CURE)


def _gated_spec(reader: Any, model: PreTrainedModel, tokenizer: Any) -> Any:
    from ctranslate2.specs.common_spec import Activation, LinearSpec

    set_linear, gated = reader.set_linear, {}

    def noting_gates(spec: Any, module: Any, *args: Any, **named: Any) -> None:
        if type(module).__name__ == GatedProjection.__name__:
            gated[spec], module = module, module.gate_proj
        set_linear(spec, module, *args, **named)

    reader.set_linear = noting_gates
    spec = reader(model, tokenizer)
    if getattr(spec.config, "unk_token", "") is None:
        # It will not load without one, though a tokenizer of bytes needs none.
        spec.config.unk_token = tokenizer.eos_token
    for stack in filter(None, (getattr(spec, name, None) for name in ("encoder", "decoder"))):
        for layer in stack.layer:
            if block := gated.get(layer.ffn.linear_0):
                # A spec takes no new attribute otherwise.
                vars(layer.ffn)["linear_0_noact"] = up = LinearSpec()
                set_linear(up, block.up_proj)
                stack.activation = np.int8(Activation[_GATES[block.gate]])
    return spec


def _our_outputs(model: PreTrainedModel, ids: Tensor) -> Tensor:
    if model.config.is_encoder_decoder:
        return _centred(model(ids, labels=ids).logits.log_softmax(-1)[0].gather(1, ids.T)[:, 0])
    return _centred(model(ids)[0])


def _their_outputs(model: PreTrainedModel, ids: Tensor, tokenizer: Any, folder: str) -> Tensor:
    import ctranslate2

    how = {"compute_type": "float32"}
    if model.config.is_encoder_decoder:
        # It adds the last token itself.
        words = tokenizer.convert_ids_to_tokens(ids[0])
        (scored,) = ctranslate2.Translator(folder, **how).score_batch([words], [words[:-1]])
        return _centred(torch.tensor(scored.log_probs))
    if model.can_generate():
        outputs = ctranslate2.Generator(folder, **how).forward_batch(ids.tolist())
    else:
        outputs = ctranslate2.Encoder(folder, **how).forward_batch(ids.tolist()).last_hidden_state
    return _centred(torch.tensor(np.array(outputs)))


def _centred(outputs: Tensor) -> Tensor:
    """A large offset would hide a difference."""
    return outputs - outputs.mean(-1, keepdim=True)
