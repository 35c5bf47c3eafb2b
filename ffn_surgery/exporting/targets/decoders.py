"""Read the layers of five families of decoder in one form: that of StableLM, with every bias."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ffn_surgery.exporting.targets.custom import Unfit
from ffn_surgery.exporting.targets.native import State


class Affine(NamedTuple):
    """A linear's or a norm's, in float64."""

    weight: Tensor
    bias: Tensor


class Layer(NamedTuple):
    attention_norm: Affine
    mlp_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    output: Affine
    gate: Affine
    up: Affine
    down: Affine
    is_parallel: bool


@dataclass(frozen=True)
class Decoder:
    """Where a family keeps each part. `settings` are StableLM's that it names otherwise.

    It `has_biases` if a linear has one, or if two norms must become one. `rows` gives those of the
    attention's inputs, stacked, that are the query's, the key's and the value's.
    """

    table: str
    stack: str
    last_norm: str
    norms: tuple[str, str]
    inputs: tuple[str, ...]
    output: str
    is_parallel: bool
    has_biases: bool
    settings: dict[str, Any]
    rows: Callable[[], list[Tensor]] | None = None
    norm_offset: float = 0

    def take_ends(self, state: State, prefix: str) -> tuple[Tensor, Affine]:
        table = state.pop(f"{prefix}{self.table}.weight")
        return table, self._norm(state, prefix + self.last_norm)

    def take_layer(self, state: State, prefix: str, index: int) -> Layer:
        at = f"{prefix}{self.stack}.{index}."
        norms = {name: self._norm(state, at + name) for name in {*self.norms}}
        inputs = [_take(state, at + name) for name in self.inputs]
        if self.rows:
            weight, bias = map(torch.cat, zip(*inputs, strict=True))
            inputs = [Affine(weight[rows], bias[rows]) for rows in self.rows()]
        others = self.output, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
        parts = *map(norms.get, self.norms), *inputs, *(_take(state, at + name) for name in others)
        return Layer._make((*parts, self.is_parallel))

    def _norm(self, state: State, name: str) -> Affine:
        weight, bias = _take(state, name)
        return Affine(weight + self.norm_offset, bias)


def _take(state: State, name: str) -> Affine:
    weight = state.pop(f"{name}.weight").double()
    return Affine(weight, state.pop(f"{name}.bias", weight.new_zeros(len(weight))).double())


def _grouped(config: Any, groups: int) -> list[Tensor]:
    """Each group has its queries' heads, then one of keys and one of values."""
    heads = config.num_attention_heads
    size = config.hidden_size // heads
    rows = torch.arange((heads + 2 * groups) * size).view(groups, -1, size)
    return [each.flatten() for each in rows.tensor_split((-2, -1), dim=1)]


def _require_room_for_output_bias(config: Any, has_one: bool, groups: int) -> None:
    if has_one and groups != config.num_attention_heads:
        raise Unfit("its attention has too few values to carry its output's bias")


_TWO_NORMS = "input_layernorm", "post_attention_layernorm"
_SEPARATE = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"


def _gpt_neox(config: Any) -> Decoder:
    return Decoder(
        *("embed_in", "layers", "final_layer_norm", _TWO_NORMS),
        *(("attention.query_key_value",), "attention.dense"),
        is_parallel=config.use_parallel_residual,
        has_biases=True,
        settings={"layer_norm_eps": config.layer_norm_eps},
        rows=lambda: _grouped(config, config.num_attention_heads),
    )


def _nemotron(config: Any) -> Decoder:
    if config.head_dim * config.num_attention_heads != config.hidden_size:
        raise Unfit("its heads do not add up to its width")
    _require_room_for_output_bias(config, config.attention_bias, config.num_key_value_heads)
    return Decoder(
        *("embed_tokens", "layers", "norm", _TWO_NORMS, _SEPARATE, "self_attn.o_proj"),
        is_parallel=False,
        has_biases=config.attention_bias or config.mlp_bias,
        settings={
            "layer_norm_eps": config.norm_eps,
            "num_key_value_heads": config.num_key_value_heads,
        },
        norm_offset=1,
    )


def _phi(config: Any) -> Decoder:
    if config.qk_layernorm:
        raise Unfit("StableLM's norms of queries and keys have no bias")
    return Decoder(
        *("embed_tokens", "layers", "final_layernorm", ("input_layernorm", "input_layernorm")),
        *(_SEPARATE, "self_attn.dense"),
        is_parallel=True,
        has_biases=True,
        settings={
            "layer_norm_eps": config.layer_norm_eps,
            "num_key_value_heads": config.num_key_value_heads,
        },
    )


def _falcon(config: Any) -> Decoder:
    if config.alibi:
        raise Unfit("StableLM has no ALiBi")
    is_new, heads = config.new_decoder_architecture, config.num_attention_heads
    groups = config.num_kv_heads if is_new else 1 if config.multi_query else heads
    norms = ("input_layernorm", "input_layernorm") if config.parallel_attn else _TWO_NORMS
    if is_new and config.num_ln_in_parallel_attn != 1:
        norms = "ln_attn", "ln_mlp"
    _require_room_for_output_bias(config, config.bias and not config.parallel_attn, groups)
    return Decoder(
        *("word_embeddings", "h", "ln_f", norms),
        *(("self_attention.query_key_value",), "self_attention.dense"),
        is_parallel=config.parallel_attn,
        has_biases=config.bias or (config.parallel_attn and norms[0] != norms[1]),
        settings={"layer_norm_eps": config.layer_norm_epsilon, "num_key_value_heads": groups},
        rows=lambda: _grouped(config, groups),
    )


def _gptj(config: Any) -> Decoder:
    size = config.n_embd // config.n_head
    rotated = config.rotary_dim or size

    def rows() -> list[Tensor]:
        """GPT-J rotates neighbours together, and StableLM one half with the other."""
        order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, size)]
        query, key, value = torch.arange(3 * config.n_embd).view(3, -1, size)
        return [each.flatten() for each in (query[:, order], key[:, order], value)]

    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": rotated / size}
    return Decoder(
        *("wte", "h", "ln_f", ("ln_1", "ln_1")),
        *(("attn.q_proj", "attn.k_proj", "attn.v_proj"), "attn.out_proj"),
        is_parallel=True,
        has_biases=True,
        settings={"layer_norm_eps": config.layer_norm_epsilon, "rope_parameters": rope},
        rows=rows,
    )


DECODERS: dict[str, Callable[[Any], Decoder]] = {
    "gpt_neox": _gpt_neox,
    "nemotron": _nemotron,
    "phi": _phi,
    "falcon": _falcon,
    "gptj": _gptj,
}
