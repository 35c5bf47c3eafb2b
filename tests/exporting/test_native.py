"""Formats that stock transformers loads with no custom code."""

import pytest
import tiny
import torch
import transformers
from grafts import grafted
from miniature import miniature
from trial import trial

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.models.probe import find_probe


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "overrides", "name", "class_name"),
    [
        ("t5", {}, "t5", "T5ForConditionalGeneration"),
        ("t5", {"scale_decoder_outputs": False}, "t5", "T5ForConditionalGeneration"),
        ("dinov2", {"hidden_size": 48}, "dinov2", "Dinov2ForImageClassification"),
        (
            "dinov2_with_registers",
            {"hidden_size": 48},
            "dinov2",
            "Dinov2WithRegistersForImageClassification",
        ),
        ("dinov3_vit", {}, "dinov3", "DINOv3ViT"),
        ("arcee", {}, "llama", "LlamaForCausalLM"),
    ],
)
def test_the_default_is_native_and_every_command_opens_it(
    model_type, overrides, name, class_name, tmp_path
):
    result = trial(miniature(model_type, **overrides), tmp_path)
    assert result.plan.format == name
    assert type(result.loaded) is getattr(transformers, type(result.loaded).__name__)
    assert type(result.loaded).__name__.startswith(class_name)
    assert result.loaded.num_parameters() == result.plan.parameters_after
    assert result.error < 0.5 * result.error_without_mlps

    data = {"data": tmp_path / "rows.parquet", "tokens": 512, "max_length": 32}
    ffn_surgery.recover(tmp_path / "out", tmp_path / "recovered", held_out_tokens=64, **data)
    ffn_surgery.export(tmp_path / "recovered", tmp_path / "half", dtype="bfloat16")
    assert not list((tmp_path / "half").glob("*.py"))
    assert 0 < next(iter(ffn_surgery.evaluate(tmp_path / "half", **data).metrics.values())) < 0.5
    with pytest.raises(SurgeryError, match="already converted"):
        ffn_surgery.convert(tmp_path / "half", tmp_path / "twice", **data)


@pytest.mark.slow
@pytest.mark.parametrize("attention_bias", [True, False])
def test_stablelm_computes_what_the_custom_format_does(attention_bias, data, tmp_path):
    source = tiny.save(miniature("gpt_neox", attention_bias=attention_bias), tmp_path / "source")
    for name in ("auto", "stablelm"):
        ffn_surgery.convert(source, tmp_path / name, data=data, format=name, **tiny.QUICK)
    native = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stablelm")
    assert type(native) is transformers.StableLmForCausalLM
    assert torch.allclose(
        native(tiny.ids()).logits, tiny.load(tmp_path / "auto")(tiny.ids()).logits, atol=1e-3
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "stablelm")
    assert tokenizer("bada kulo").input_ids == tiny.tokenizer()("bada kulo").input_ids


@pytest.mark.parametrize(
    ("model_type", "overrides", "options", "obstacle"),
    [
        ("t5", {}, {"include": "encoder"}, "only some"),
        ("falcon", {"alibi": True}, {}, "ALiBi"),
        ("phi", {"qk_layernorm": True}, {}, "norms of queries"),
        ("nemotron", {"attention_bias": True, "num_key_value_heads": 2}, {}, "too few values"),
        ("dinov2", {}, {}, "is not the one planned"),
        ("bert", {}, {}, "no such class"),
    ],
)
def test_what_cannot_be_native_is_custom_or_else_refused(
    model_type, overrides, options, obstacle, tmp_path
):
    miniature(model_type, **overrides).save_pretrained(tmp_path)
    assert ffn_surgery.inspect(tmp_path, **options).format == "custom"
    with pytest.raises(SurgeryError, match=obstacle):
        ffn_surgery.inspect(tmp_path, format="native", **options)


FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}
FOLDS = {
    "parallel GPT-NeoX": ("gpt_neox", {}),
    "sequential GPT-NeoX": ("gpt_neox", {"use_parallel_residual": False}),
    "Nemotron": ("nemotron", {"num_key_value_heads": 2}),
    "Nemotron with biases": ("nemotron", {"attention_bias": True, "mlp_bias": True}),
    "Falcon-7B": ("falcon", {}),
    "Falcon-40B": ("falcon", FALCON_40B),
    "Falcon-11B": ("falcon", FALCON_40B | {"num_ln_in_parallel_attn": 1}),
    "sequential Falcon": ("falcon", {"parallel_attn": False, "multi_query": False, "bias": True}),
    "Phi": ("phi", {"num_key_value_heads": 2}),
    "GPT-J": ("gptj", {}),
    "ViT": ("vit", {}),
    "DeiT": ("deit", {}),
    "T5": ("t5", {}),
    "DINOv2": ("dinov2", {}),
    "Arcee": ("arcee", {}),
}


@pytest.mark.parametrize("name", FOLDS)
def test_a_custom_model_exports_as_a_stock_class_with_the_same_logits(name, tmp_path, out):
    model_type, overrides = FOLDS[name]
    model = grafted(miniature(model_type, **overrides), tmp_path / "custom")
    report = ffn_surgery.export(tmp_path / "custom", out, format="native")
    assert not list(out.glob("*.py"))
    native = getattr(transformers, report.origin.auto_class).from_pretrained(out)
    assert native.num_parameters() == report.plan.parameters_after
    inputs = find_probe(model).inputs
    inputs |= {"input_ids": tiny.ids(1, 40)} if model.can_generate() and name != "T5" else {}
    inputs.pop("attention_mask", None)
    assert torch.allclose(native(**inputs).logits, model(**inputs).logits, atol=2e-4)


@pytest.mark.parametrize("format_", [None, "stablelm"])
def test_padding_changes_no_output(format_, tmp_path, out):
    model = grafted(miniature("gpt_neox"), tmp_path / "custom", widths=[50, 64])
    report = ffn_surgery.export(tmp_path / "custom", tmp_path / "once", format=format_, pad_to=32)
    assert [site.width for site in report.plan.sites] == ([96, 96] if format_ else [64, 64])
    report = ffn_surgery.export(tmp_path / "once", out, pad_to=128)
    padded = tiny.load(out)
    assert padded.num_parameters() == report.plan.parameters_after
    assert [len(w) for k, w in padded.named_parameters() if "up_proj.weight" in k] == [128, 128]
    assert torch.allclose(padded(tiny.ids()).logits, model(tiny.ids()).logits, atol=2e-4)


def test_a_fold_is_rounded_only_on_request(tmp_path):
    model = grafted(miniature("gpt_neox"), tmp_path / "custom", dtype=torch.bfloat16)
    for dtype in (None, "bfloat16"):
        ffn_surgery.export(
            tmp_path / "custom", tmp_path / str(dtype), format="stablelm", dtype=dtype
        )
    exact, rounded = (tiny.load(tmp_path / name) for name in ("None", "bfloat16"))
    assert (exact.dtype, rounded.dtype) == (torch.float32, torch.bfloat16)
    assert torch.allclose(exact(tiny.ids()).logits, model(tiny.ids()).logits, atol=2e-4)


def test_a_vit_keeps_its_way_of_preparing_pictures(tmp_path, out):
    grafted(miniature("vit"), tmp_path / "custom")
    (tmp_path / "custom/preprocessor_config.json").write_text('{"do_normalize": true, "size": 64}')
    ffn_surgery.export(tmp_path / "custom", out, format="dinov2")
    processor = transformers.AutoImageProcessor.from_pretrained(out)
    assert type(processor).__name__.startswith("ViTImageProcessor")


def test_a_native_model_does_not_become_another_format(tmp_path, out):
    grafted(miniature("gpt_neox"), tmp_path / "custom")
    ffn_surgery.export(tmp_path / "custom", tmp_path / "native", format="native")
    with pytest.raises(SurgeryError, match="cannot become custom"):
        ffn_surgery.export(tmp_path / "native", out, format="custom")


@pytest.mark.parametrize(
    ("model_type", "options", "widths"),
    [
        ("gpt2", {}, {32: (64, 96), 128: (128,)}),
        ("gpt_neox", {"format": "stablelm"}, {32: (63, 95), 128: (127,)}),
        ("gpt2", {"width": 64}, {128: (128,)}),
    ],
)
def test_the_plan_names_widths_that_need_no_padding(model_type, options, widths, tmp_path):
    miniature(model_type, n_inner=128).save_pretrained(tmp_path)
    assert ffn_surgery.inspect(tmp_path, **options).quantisable_widths == widths
