"""Decoders with LayerNorm and rotary positions, rewritten as StableLM.

StableLM has biases on query, key and value alone, and a parallel layer has one norm. Where that
is too little, a norm becomes `x = n + 1`, with n the normalised input. Since n sums to zero, the
mean of x is always 1, so any affine map of n is a linear map of x.

A further unit, which is constant, adds the MLP's bias, and in a parallel layer the attention's.
Otherwise the attention's goes into the values, since attention weights sum to 1.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.exporting.targets.custom import Unfit
from ffn_surgery.exporting.targets.decoders import DECODERS, Affine, Layer
from ffn_surgery.exporting.targets.native import Native, State, is_native
from ffn_surgery.surgery.width import rounded_up, roundest_from

# The constant unit's gate. silu is as good as linear there, so rounding is not magnified.
_OPEN = 8.0
_KEPT = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "initializer_range"),
    *("max_position_embeddings", "tie_word_embeddings", "use_cache", "attention_dropout"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type"),
    "rope_parameters",
)
_HEADS = "Model", "ForCausalLM", "ForSequenceClassification"


class StableLM(Native):
    def class_name(self, name: str, config: Any) -> str:
        if head := next((each for each in _HEADS if name.endswith(each)), None):
            return f"StableLm{head}"
        raise Unfit("StableLM has no such head")

    def fields(self, config: Any, gate: str) -> dict[str, Any]:
        decoder = DECODERS[config.model_type](config)
        fields = {key: getattr(config, key) for key in _KEPT if hasattr(config, key)}
        fields |= {"use_parallel_residual": decoder.is_parallel, "use_qkv_bias": decoder.has_biases}
        fields |= {"num_key_value_heads": config.num_attention_heads} | decoder.settings
        # StableLM's own default is a quarter.
        rope = {"partial_rotary_factor": 1.0} | fields["rope_parameters"]
        return fields | {"rope_parameters": rope}

    def spare_units(self, config: Any) -> int:
        return int(not is_native(config) and DECODERS[config.model_type](config).has_biases)

    def stored_width(self, config: Any, width: int, multiple: int) -> int:
        spare = self.spare_units(config)
        # An odd width makes products slow.
        return (
            roundest_from(width + 1)
            if spare and multiple == 1
            else rounded_up(width + spare, multiple)
        )

    def weights(self, state: State, prefix: str, config: Any, native: PreTrainedModel) -> State:
        decoder = DECODERS[config.model_type](config)
        table, norm = decoder.take_ends(state, prefix)
        body = {"embed_tokens.weight": table}
        for index in range(config.num_hidden_layers):
            layer = _folded(decoder.take_layer(state, prefix, index), decoder.has_biases)
            body |= {f"layers.{index}.{name}": _stored(each) for name, each in layer.items()}
        heads = {key.replace("embed_out.", "lm_head."): tensor for key, tensor in state.items()}
        if "lm_head.bias" in heads:
            head = Affine(*(heads.pop(f"lm_head.{kind}").double() for kind in ("weight", "bias")))
            heads["lm_head.weight"], norm = _stored(_without_bias(head, norm)), _plus_one(norm)
        body |= {f"norm.{kind}": _stored(each) for kind, each in norm._asdict().items()}
        return heads | {"model." * bool(prefix) + key: tensor for key, tensor in body.items()}


def _stored(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor.to(torch.float32, copy=True).contiguous())


def _plus_one(norm: Affine) -> Affine:
    return Affine(torch.ones_like(norm.weight), torch.ones_like(norm.weight))


def _after(linear: Affine, norm: Affine) -> Affine:
    """Does to x what the norm and the linear did to n."""
    scaled = linear.weight * norm.weight
    return Affine(scaled, linear.bias + linear.weight @ norm.bias - scaled.sum(1))


def _without_bias(linear: Affine, norm: Affine) -> Tensor:
    weight, bias = _after(linear, norm)
    return weight + bias[:, None] / weight.shape[1]


def _folded(layer: Layer, has_biases: bool) -> dict[str, Tensor]:
    attention = {"q_proj": layer.query, "k_proj": layer.key, "v_proj": layer.value}
    norms = {"input_layernorm": layer.attention_norm, "post_attention_layernorm": layer.mlp_norm}
    gate, up, down = layer.gate.weight, layer.up.weight, layer.down.weight
    if has_biases:
        gate, up = (_without_bias(each, layer.mlp_norm) for each in (layer.gate, layer.up))
        constant = layer.down.bias
        if layer.is_parallel:
            attention = {
                name: _after(each, layer.attention_norm) for name, each in attention.items()
            }
            norms["input_layernorm"] = _plus_one(layer.attention_norm)
            constant = constant + layer.output.bias
        elif layer.output.bias.any():
            shift = torch.linalg.pinv(layer.output.weight) @ layer.output.bias
            attention["v_proj"] = layer.value._replace(bias=layer.value.bias + shift)
        norms["post_attention_layernorm"] = _plus_one(layer.mlp_norm)
        mean = torch.full_like(gate[:1], 1 / gate.shape[1])
        gate, up = torch.cat([gate, _OPEN * mean]), torch.cat([up, mean])
        activity = nn.functional.silu(down.new_tensor(_OPEN))
        down = torch.cat([down, constant[:, None] / activity], dim=1)
    if layer.is_parallel:
        del norms["post_attention_layernorm"]

    new = {"mlp.gate_proj.weight": gate, "mlp.up_proj.weight": up, "mlp.down_proj.weight": down}
    new["self_attn.o_proj.weight"] = layer.output.weight
    for name, each in attention.items():
        new[f"self_attn.{name}.weight"] = each.weight
        new |= {f"self_attn.{name}.bias": each.bias} if has_biases else {}
    for name, each in norms.items():
        new |= {f"{name}.weight": each.weight, f"{name}.bias": each.bias}
    return new
