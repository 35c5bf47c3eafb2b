"""model.gguf, for llama.cpp, from the StableLM form of a language model."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

from ffn_surgery.errors import SurgeryError, writing
from ffn_surgery.exporting.targets.decoders import DECODERS
from ffn_surgery.models.load import Loader
from ffn_surgery.surgery.site import Plan
from ffn_surgery.tasks.causal_lm import CausalLM

NAME = "model.gguf"
# The blocks of K-quants, and of the others.
_BLOCKS = 256, 32
_THEIR_CONVERTER = "Export with --format native, and run llama.cpp's convert_hf_to_gguf.py on that."


def needs(plan: Plan, loader: Loader) -> tuple[str, int]:
    import_module("gguf")
    config = loader.config
    if plan.task != CausalLM.name or config.model_type not in (*DECODERS, "stablelm"):
        raise SurgeryError(
            f"--format gguf needs a language model with a StableLM form, not {plan.architecture}.",
            "docs/runtimes.md has the routes for each family.",
        )
    if getattr(config, "rope_parameters", {}).get("rope_type", "default") != "default":
        raise SurgeryError("--format gguf does not write scaled positions.", _THEIR_CONVERTER)
    _tokenizer_settings(loader.preprocessors.tokenizer)
    return "stablelm", next((size for size in _BLOCKS if not config.hidden_size % size), 1)


def _tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """llama.cpp knows ways to split text only by name, and a wrong one raises no error."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    settings = json.loads(backend.to_str()) if backend else {}
    splitter, model = settings.get("pre_tokenizer") or {}, settings.get("model", {})
    is_gpt2 = (
        (model.get("type"), splitter.get("type")) == ("BPE", "ByteLevel")
        and splitter.get("use_regex", True)
        and not (splitter["add_prefix_space"] or model.get("ignore_merges"))
        and settings["normalizer"] in (None, {"type": "NFC"})
    )
    if not is_gpt2:
        raise SurgeryError("--format gguf writes only tokenizers like GPT-2's.", _THEIR_CONVERTER)
    return settings


def write(model: PreTrainedModel, folder: Path) -> None:
    import gguf

    config, family = model.config, gguf.MODEL_ARCH.STABLELM
    head_size, rope = config.hidden_size // config.num_attention_heads, config.rope_parameters
    is_float32 = model.dtype == torch.float32
    writer = gguf.GGUFWriter(folder / NAME, gguf.MODEL_ARCH_NAMES[family])
    writer.add_file_type(
        gguf.LlamaFileType.ALL_F32 if is_float32 else gguf.LlamaFileType.MOSTLY_F16
    )
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(int(rope["partial_rotary_factor"] * head_size))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_parallel_residual(config.use_parallel_residual)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(folder), config.vocab_size)

    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    for key, tensor in model.state_dict().items():
        stored = tensor.half() if tensor.ndim > 1 and not is_float32 else tensor.float()
        if not stored.isfinite().all():
            raise SurgeryError(f"{key} is too large for float16.", "Give --dtype float32.")
        writer.add_tensor(str(names.get_name(key, (".weight", ".bias"))), stored.numpy())
    with writing(folder):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _add_tokenizer(writer: Any, tokenizer: Any, size: int) -> None:
    from gguf import TokenType

    settings = _tokenizer_settings(tokenizer)
    words = {
        number: (word, TokenType.NORMAL) for word, number in settings["model"]["vocab"].items()
    }
    for each in settings["added_tokens"]:
        kind = TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
        words[each["id"]] = each["content"], kind
    rows = [words.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([word for word, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges([" ".join(pair) for pair in settings["model"]["merges"]])
    around = tokenizer("a").input_ids
    for name, at in (("bos", 0), ("eos", -1)):
        if (number := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(number)
        getattr(writer, f"add_add_{name}_token")(around[at] == number)
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
