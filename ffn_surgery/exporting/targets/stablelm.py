"""GPT-NeoX with SwiGLU blocks, rewritten as StableLM.

StableLM's layer has one norm where GPT-NeoX's has two, and biases on query, key and value alone.
The one norm becomes `x = n + 1`, where n is the normalised input. Since n sums to zero, the mean
of x is always 1, so any affine map of n is a linear map of x. Attention weights sum to 1, so a
constant added to the layer's output can be added to the values.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ffn_surgery.exporting.targets.custom import Unfit
from ffn_surgery.exporting.targets.native import Native
from ffn_surgery.surgery.site import Site

_RENAMED = {"embed_in.": "embed_tokens.", "final_layer_norm.": "norm.", "embed_out.": "lm_head."}


def _settings(config: Any, site: Site) -> dict[str, Any]:
    if not config.use_parallel_residual:
        raise Unfit("its attention and MLP do not run in parallel")
    return {
        "intermediate_size": site.width,
        "hidden_act": "silu",
        "num_key_value_heads": config.num_attention_heads,
        "use_qkv_bias": True,
    }


def _weights(state: dict[str, Tensor], prefix: str, config: Any) -> dict[str, Tensor]:
    """`state` has GPT-NeoX's names, but for the MLPs' gate_proj, up_proj and down_proj."""
    new_prefix = "model." if prefix else ""
    folded: dict[str, Tensor] = {}
    for index in range(config.num_hidden_layers):
        old = f"{prefix}layers.{index}."
        layer = {
            key[len(old) :]: state.pop(key).double() for key in list(state) if key.startswith(old)
        }
        for name, tensor in _layer(layer, config.num_attention_heads).items():
            folded[f"{new_prefix}layers.{index}.{name}"] = nn.Parameter(tensor.float().contiguous())
    for key, tensor in state.items():
        name = new_prefix + key.removeprefix(prefix) if key.startswith(prefix) else key
        for before, after in _RENAMED.items():
            name = name.replace(before, after)
        folded[name] = tensor
    return folded


def _layer(old: dict[str, Tensor], heads: int) -> dict[str, Tensor]:
    def bias(name: str) -> Tensor:
        return old.get(f"{name}.bias", old[f"{name}.weight"].new_zeros(len(old[f"{name}.weight"])))

    def after_norm(name: str, norm: str) -> tuple[Tensor, Tensor]:
        """The matrix and the bias that do to x what the norm and the linear did to n."""
        scaled = old[f"{name}.weight"] * old[f"{norm}.weight"]
        return scaled, bias(name) + old[f"{name}.weight"] @ bias(norm) - scaled.sum(1)

    output, ones = old["attention.dense.weight"], torch.ones_like(old["input_layernorm.weight"])
    new = {"input_layernorm.weight": ones, "input_layernorm.bias": ones.clone()}
    new |= {"self_attn.o_proj.weight": output, "mlp.down_proj.weight": old["mlp.down_proj.weight"]}
    for name in ("mlp.gate_proj", "mlp.up_proj"):
        matrix, offset = after_norm(name, "post_attention_layernorm")
        new[f"{name}.weight"] = matrix + offset[:, None] / len(ones)

    fused = after_norm("attention.query_key_value", "input_layernorm")
    for index, name in enumerate("qkv"):
        for kind, tensor in zip(("weight", "bias"), fused, strict=True):
            by_head = tensor.unflatten(0, (heads, 3, -1))
            new[f"self_attn.{name}_proj.{kind}"] = by_head[:, index].flatten(0, 1)
    constant = bias("attention.dense") + bias("mlp.down_proj")
    new["self_attn.v_proj.bias"] += torch.linalg.pinv(output) @ constant
    return new


# Its weights are all rewritten, so it is never chosen unasked.
STABLELM = Native(
    ("gpt_neox",), _settings, classes=("GPTNeoX", "StableLm"), weights=_weights, automatic=False
)
