"""Tiny random models, a tokenizer and text, all made locally."""

import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY = 384
END = "<|endoftext|>"
QUICK = {"tokens": 3000, "held_out_tokens": 256, "max_length": 32, "epochs": 4, "device": "cpu"}
BRIEF = {"tokens": 1000, "held_out_tokens": 128, "max_length": 32}
QUICK_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]

_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "emb_dim", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_ff", "dff"), 128),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 128),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    **dict.fromkeys(("initializer_range", "init_std"), 0.15),
    "head_dim": 8,
    "rotary_dim": 4,
    "max_position_embeddings": 64,
    "vocab_size": VOCABULARY,
}


def sentences(count, seed=0):
    rng = random.Random(seed)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiouéü"]

    def word():
        return "".join(rng.choices(syllables, k=rng.randint(1, 3)))

    return [" ".join(word() for _ in range(rng.randint(8, 20))) + "." for _ in range(count)]


@cache
def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sentences(200), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=END,
        eos_token=END,
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    )


@cache
def encoder_tokenizer(template="[CLS] $A [SEP]"):
    backend = Tokenizer(models.BPE(unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = {"pad": "[PAD]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "unk": "[UNK]"}
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=[*special.values()], show_progress=False
    )
    backend.train_from_iterator(sentences(200), trainer)
    backend.post_processor = processors.TemplateProcessing(
        template, "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    tokens = {f"{name}_token": token for name, token in special.items()}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=64, eos_token="[SEP]", **tokens
    )


def config(model_type, **overrides):
    default = transformers.AutoConfig.for_model(model_type)
    stored = default.to_dict()
    sizes = {default.attribute_map.get(name, name): size for name, size in _SIZES.items()}
    sizes = {name: size for name, size in sizes.items() if name in stored}
    return transformers.AutoConfig.for_model(model_type, **sizes | overrides)


def model(model_type, auto=transformers.AutoModelForCausalLM, **overrides):
    torch.manual_seed(0)
    built = auto.from_config(config(model_type, **overrides)).eval().requires_grad_(False)
    for name, weight in built.named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.1)
    return built


def save(built, folder, **arguments):
    built.save_pretrained(folder, **arguments)
    tokenizer().save_pretrained(folder)
    return folder


def ids(rows=2, length=16):
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(1))


def load(folder, **arguments):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, trust_remote_code=True, **arguments)


@torch.no_grad()
def kl(original, converted):
    old, new = (m(ids(16, 32)).logits.float().log_softmax(-1) for m in (original, converted))
    return float((old.exp() * (old - new)).sum(-1).mean())
