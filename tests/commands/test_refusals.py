"""Bad input stops before the long work, with the cause and the cure, and changes nothing."""

import pytest
import tiny
import torch
import transformers
from helpers import contents, edit_json, write_jsonl
from safetensors.torch import save_file

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.exporting.output import Output


@pytest.fixture
def refused(converted, tmp_path, out, monkeypatch):
    def long_work(*_, **__):
        pytest.fail("the long work began")

    for name in (
        "commands.convert.operate",
        "training.loop.Loop.run",
        "data.text_dataset.sample_tokens",
    ):
        monkeypatch.setattr(f"ffn_surgery.{name}", long_work)

    def check(cause, cure, model, out=out, command=ffn_surgery.convert, **options):
        before = contents(tmp_path), set(tmp_path.iterdir())
        with pytest.raises(SurgeryError) as raised:
            command(model, out, **options)
        assert cause in raised.value.cause
        assert cure in raised.value.cure
        assert (contents(tmp_path), set(tmp_path.iterdir())) == before

    return check


def test_missing_model(refused, tmp_path, monkeypatch):
    refused("no model at", "Check the path", tmp_path / "nowhere")
    refused("no config.json", "save_pretrained", tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("Cannot find the model", "Check the name", "no-such-owner/no-such-model")


def test_already_gated_or_converted(refused, converted, tmp_path):
    refused("already gated", "as it is", tiny.save(tiny.model("llama"), tmp_path / "llama"))
    refused("already converted", "recover", converted)


def test_quantised(refused, original_copy):
    save_file({"weight": torch.zeros(8, 8, dtype=torch.int8)}, original_copy / "model.safetensors")
    refused("quantised", "full-precision", original_copy)
    edit_json(
        original_copy / "config.json", quantization_config={"quant_method": "gptq", "bits": 4}
    )
    refused("is quantised", "full-precision", original_copy)


def test_a_config_that_points_at_another(refused, original_copy):
    edit_json(original_copy / "config.json", configuration_files=["config.4.0.0.json"])
    refused("points at others", "without that key", original_copy)


def test_adapter_only(refused, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused("adapter", "merge_and_unload", tmp_path / "adapter")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_file(name, refused, original_copy):
    (original_copy / name).write_bytes((original_copy / name).read_bytes()[:100])
    refused(f"{name} of", "again", original_copy)


def test_weights_that_are_missing_or_not_finite(refused, original_copy):
    edit_json(original_copy / "config.json", n_layer=3)
    refused("lacks 12 of its weights", "config.json", original_copy)
    model = tiny.model("gpt2")
    model.transformer.ln_f.weight[3] = torch.nan
    refused("NaN", "earlier checkpoint", tiny.save(model, original_copy))


def test_a_model_with_fewer_positions_than_its_config_says(refused, tmp_path):
    roberta = tiny.save(tiny.model("roberta", is_decoder=True), tmp_path / "roberta")
    refused("window of 64 tokens", "--max-length", roberta)


def test_no_tokenizer(refused, original_copy):
    for path in original_copy.glob("tokenizer*"):
        path.unlink()
    refused("tokenizer", "tokenizer.save_pretrained", original_copy)


def test_a_causal_head_that_is_not_causal(refused, tmp_path):
    refused("not causal", "masked LM", tiny.save(tiny.model("bert"), tmp_path / "bert"))


def test_only_a_causal_model_needs_no_data(refused, tmp_path):
    encoder = tiny.save(tiny.model("bert", transformers.AutoModel), tmp_path / "bert")
    refused("its own data", "--data rows.csv", encoder)


@pytest.mark.parametrize(
    ("name", "content", "cause", "cure"),
    [
        ("a.txt", "", "empty", "with text"),
        ("a.txt", "\n \n\n", "no text", "with text"),
        ("a.jsonl", '{"text": ""}\n{"text": null}\n', "no text", "with text"),
        ("a.txt", "One sentence. And another.\nA third.", "too small", "more text"),
        ("a.txt", "The same words again. " * 5000, "too small", "more text"),
        ("a.jsonl", '{"text": "cut of', "not valid JSON", "JSON Lines"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "\\ud83d"}', "Line 3 of", "JSON Lines"),
        ("a.json", "[1, 2]", "where a row should be", "JSON Lines"),
        ("a.jsonl", '{"question": "a", "answer": "b"}', "question, answer", "--text-column"),
        ("a.jsonl", '{"text": ["a", "b"]}', "holds list", "--text-column"),
        ("a.parquet", "not parquet", "Cannot read", "Parquet"),
        ("a.xlsx", "cells", ".xlsx file", "Parquet"),
    ],
    ids=lambda value: value[:20],
)
def test_unusable_data(name, content, cause, cure, refused, original, tmp_path):
    (tmp_path / name).write_text(content)
    refused(cause, cure, original, data=tmp_path / name)


def test_missing_data_or_column(refused, original, tmp_path):
    refused("no data at", "--data", original, data="corpus/missing.jsonl")
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    refused("no column `body`", "--text-column", original, data=data, text_column="body")


def test_out_that_would_harm_something(refused, original_copy, tmp_path):
    (tmp_path / "link").symlink_to(original_copy)
    for out in (original_copy, original_copy / "inside", tmp_path / "link"):
        refused("source model", "new folder", original_copy, out)
    (tmp_path / "notes.txt").write_text("mine")
    refused("already holds files", "new or empty", original_copy, tmp_path)
    refused("is a file", "new or empty", original_copy, tmp_path / "notes.txt")
    refused("Cannot write", "folder that you own", original_copy, tmp_path / "notes.txt/out")


def test_out_that_another_run_is_writing(refused, original, out):
    with Output(out).claimed():
        refused("Another run", "Wait", original)


def test_bad_options(refused, original, data):
    refused("`tokens` is 50", "512", original, tokens=50)
    refused("64 positions", "64 or less", original, data=data, max_length=128)
    refused("no option `token`", "`tokens`", original, token=5000)
    refused("leave no MLP", "Exclude less", original, exclude="mlp")
    refused("--format native", "trust_remote_code", original, format="native")
    refused("Whisper", "Leave it out", original, language="en")
    refused("device", "--device cpu", original, device="abacus")


def test_recover_needs_a_converted_model_and_its_own_original(
    refused, original, converted_copy, out
):
    recover = {"command": ffn_surgery.recover}
    refused("not a converted model", "convert", original, **recover)
    refused("local folder", "--original", converted_copy, **recover)
    other = tiny.save(tiny.model("gpt2", initializer_range=0.1), out.with_name("other"))
    refused("not those", "--original", converted_copy, original=other, **recover)
    refused("source model", "new folder", converted_copy, other / "in", original=other, **recover)
    edit_json(converted_copy / "report.json", format_version=99)
    refused("newer format", "Upgrade", converted_copy, **recover)


def test_layouts_that_would_quietly_run_as_something_else(refused, converted, monkeypatch):
    for name, value, cause, cure in (
        ("ACCELERATE_USE_FSDP", "true", "the first FSDP", "fsdp2.yaml"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed", "fsdp2.yaml"),
        ("ACCELERATE_MIXED_PRECISION", "fp16", "fp16", "bf16"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            refused(cause, cure, converted, command=ffn_surgery.recover)
