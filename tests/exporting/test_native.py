"""Formats that stock transformers loads with no custom code."""

import pytest
import tiny
import torch
import transformers
from miniature import miniature
from trial import trial

import ffn_surgery
from ffn_surgery import SurgeryError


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
        ("gpt_neox", {"use_parallel_residual": False}, {}, "parallel"),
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
