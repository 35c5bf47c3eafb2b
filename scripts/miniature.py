"""Tiny random models of any type in transformers, for the census and the tests."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from ffn_surgery.composed_swiglu import stock_heads
from ffn_surgery.models.probe import find_probe

VOCABULARY = 384
_MOST_PARAMETERS = 30_000_000
_HEADS = (
    "ImageTextToText SpeechSeq2Seq Seq2SeqLM MaskedLM CausalLM CTC "
    "ZeroShotImageClassification ImageClassification ObjectDetection"
)

_DEPTH = re.compile(r"(^|_)(layers|n_layer|depth|num_blocks)$")
_WIDTH = re.compile(
    r"size|dim|channels|width|d_model|d_ff|d_kv|d_inner|dff|embd|rank|d_head|features"
)
_NOT_WIDTH = re.compile(
    r"image|img|patch|window|kernel|vocab|position|chunk|block|mel|codebook|out_feat|^feature_size"
)
_OFTEN_UNSET = {
    "vocab_size": VOCABULARY,
    "image_token_index": 300,
    "prediction_length": 8,
    "context_length": 16,
    "decoder_start_token_id": 0,
}
# Default configs that leave out what every checkpoint of the type has.
_INCOMPLETE: dict[str, dict[str, Any]] = {"esm": {"pad_token_id": 1, "mask_token_id": 2}}
_AT_MOST = {
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(
        (
            "attention_window",
            "chunk_size",
            "ssm_state_size",
            "mamba_chunk_size",
            "num_queries",
            "window_size",
        ),
        8,
    ),
    "max_source_positions": 64,
    "num_frames": 4,
}
_FIXED = {
    r"(^|_)(intermediate_size|(ffn|mlp)_dim|ffn_hidden_size|d_?ff|d_inner|dim_feedforward)$": 128,
    r"(^|_)((hidden|embedding)_size|d_model|n_embd|(emb|embed|embed_proj)_dim)$|^dim$": 32,
    r"(^|_)(heads|n_head)$": 4,
    r"^(head_dim|d_kv|d_head|kv_channels)$": 8,
    r"^rotary_dim$": 4,
}


def model_class(model_type: str) -> Any:
    """The class that a checkpoint of this type usually has. None for a part of another type."""
    heads = stock_heads(transformers.CONFIG_MAPPING[model_type])
    usual = [*(f"AutoModelFor{name}" for name in _HEADS.split()), "AutoModel", *heads]
    if (
        "AutoModelForSeq2SeqLM" in heads
        and "AutoModelForCausalLM" in heads
        and not transformers.AutoConfig.for_model(model_type).is_encoder_decoder
    ):
        usual.insert(0, "AutoModelForCausalLM")
    return next((heads[name] for name in usual if name in heads), None)


def miniature(model_type: str, class_: Any = None, **overrides: Any) -> PreTrainedModel:
    """The first shrunken config that runs all its towers. It raises the first failure."""
    overrides = _INCOMPLETE.get(model_type, {}) | overrides
    class_, faults, partial = class_ or model_class(model_type), [], []
    for fields in _shrunken(transformers.AutoConfig.for_model(model_type, **overrides).to_dict()):
        try:
            config = transformers.CONFIG_MAPPING[model_type].from_dict(fields | overrides)
            with torch.device("meta"):
                if class_._from_config(config).num_parameters() > _MOST_PARAMETERS:
                    raise ValueError("it stays too large")
            model = _random(class_, config)
            inputs = find_probe(model).inputs
        # Configs and models reject sizes with every kind of exception.
        except Exception as fault:
            faults.append(fault)
            continue
        if (
            "vision_config" not in fields
            or "input_ids" not in inputs
            or any("pixel" in name for name in inputs)
        ):
            return model
        partial.append(model)
    if partial:
        return partial[0]
    raise faults[0]


def shallow_config(model_type: str) -> Any:
    """The default config at its own widths, with few layers and experts."""
    fields = transformers.AutoConfig.for_model(model_type).to_dict()
    return transformers.CONFIG_MAPPING[model_type].from_dict(_shrink(fields, 1, shallow=True))


def _random(class_: Any, config: Any) -> PreTrainedModel:
    """No weight is left at zero or near it, so every MLP affects the outputs."""
    torch.manual_seed(0)
    model = class_._from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.nan_to_num_(0, 0, 0).add_(
                torch.randn_like(weight) * (0.05 if weight.ndim < 3 else 0.01)
            )
        # A depth head ends in one channel and a ReLU, which must not be dead.
        if weight.shape == (1,):
            weight.add_(3)
    return model


def _shrunken(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Widths set to fixed sizes, or all divided alike; then the same at the full depth."""
    for shallow in (True, False):
        for divisor in (None, 16, 8, 4):
            with suppress(TypeError):
                yield _shrink(fields, divisor, shallow)


def _shrink(fields: dict[str, Any], divisor: int | None, shallow: bool) -> dict[str, Any]:
    depths = {v for k, v in fields.items() if _DEPTH.search(str(k)) and type(v) is int and v > 2}

    def width(name: str, value: Any) -> Any:
        if type(value) is not int or value <= 0:
            return value
        fixed = next((size for pattern, size in _FIXED.items() if re.search(pattern, name)), None)
        if divisor is None and fixed:
            return fixed if fixed == 128 else min(value, fixed)
        scaled = _WIDTH.search(name) and not _NOT_WIDTH.search(name) and value >= 32
        return value // (divisor or 8) if scaled and value % (divisor or 8) == 0 else value

    def shrink(name: str, value: Any) -> Any:
        if value is None and divisor is None and name in ("head_dim", "num_key_value_heads"):
            return width(name, 1000)
        if name == "per_layer_config" and shallow:
            return None
        if value is None:
            return _OFTEN_UNSET.get(name)
        if isinstance(value, dict) and value.get("model_type") == "timm_backbone":
            # timm is not a dependency, and transformers has the same ResNet.
            stages = [f"stage{index}" for index in value.get("out_indices") or [4]]
            value = transformers.ResNetConfig(out_features=stages).to_dict()
        if isinstance(value, dict):
            return (
                value
                if name in ("id2label", "label2id")
                else _shrink(
                    value, divisor, shallow and (name != "backbone_config" or "depths" in value)
                )
            )
        if isinstance(value, list | tuple):
            if shallow and name.endswith("depths"):
                return [min(depth, 1) if type(depth) is int else depth for depth in value]
            if shallow and len(value) in depths and re.search("type|layer|intermediate", name):
                return [value[0], value[-1]]
            return [shrink(name, item) for item in value]
        if type(value) is not int:
            return value
        if shallow and _DEPTH.search(name):
            return min(value, 2)
        if name.endswith("vocab_size") and value > VOCABULARY:
            return VOCABULARY
        if re.search(r"token_(id|index)$", name) and value >= VOCABULARY:
            return VOCABULARY - 1 - value % 100
        if re.search(r"(^|_)(num|n)_.*experts$", name):
            return min(value, 4)
        if name.endswith(("experts_per_tok", "top_k")):
            return min(value, 2)
        if (
            name == "image_size"
            and divisor is None
            and type(fields.get("patch_size")) is int
            and "depths" not in fields
        ):
            return 4 * fields["patch_size"]
        if name in _AT_MOST:
            return min(value, _AT_MOST[name])
        return width(name, value)

    shrunk = {name: shrink(str(name), value) for name, value in fields.items()}
    if divisor is None and "hidden_dim" in shrunk and "dim" in shrunk:
        shrunk["hidden_dim"] = 128
    for text in filter(None, (shrunk, shrunk.get("text_config"))):
        rope = text.get("rope_parameters") or {}
        if "mrope_section" in rope or (text is not shrunk and "rope_type" in rope):
            _fit_rope_sections(text, rope)
    if shallow and "depths" not in fields and depths:
        for stale in ("stage_names", "out_features", "out_indices"):
            shrunk.pop(stale, None)
    return shrunk


def _fit_rope_sections(text: dict[str, Any], rope: dict[str, Any]) -> None:
    """Models of the Qwen-VL kind share a head's rotary pairs between time, height and width."""
    head = text.get("head_dim") or (text.get("hidden_size") or 0) // (
        text.get("num_attention_heads") or 1
    )
    pairs = int(head * rope.get("partial_rotary_factor", 1)) // 2
    rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]
