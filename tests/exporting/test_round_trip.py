"""A model comes back from training as `save_pretrained` wrote it, or as an adapter."""

import json
import shutil

import kinds
import peft
import pytest
import tiny
import torch
import transformers as tf
from clusters import do, weights, work
from grafts import grafted
from helpers import ROOT, contents, edit_json, write_jsonl
from miniature import miniature

import ffn_surgery
from ffn_surgery import SurgeryError

TEXTS, MOODS = kinds.short_texts(400), ["sad", "calm", "glad"]
CLASSIFIER, TRUST = tf.AutoModelForSequenceClassification, {"trust_remote_code": True}


@torch.no_grad()
def tuned(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.add_(0.02 * torch.randn_like(weight) * weight.requires_grad)
    return model.eval()


def assert_exports_as(model, folder, out, auto=tf.AutoModelForCausalLM, **options):
    report = ffn_surgery.export(folder, out, **options)
    exported = auto.from_pretrained(out, **TRUST)
    assert torch.allclose(
        exported(tiny.ids() % 300).logits, model(tiny.ids() % 300).logits, atol=1e-4
    )
    assert report.plan.parameters_after == exported.num_parameters()
    assert f"{auto.__name__}.from_pretrained" in (out / "README.md").read_text()
    return report


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    source, options = kinds.checkpoint("masked", folder := tmp_path_factory.mktemp("masked"))
    ffn_surgery.convert(source, folder / "converted", **options, **tiny.BRIEF)
    return folder


def test_the_config_carries_the_record(converted, original, data, tmp_path, out):
    folder = tiny.save(tiny.load(converted), tmp_path / "saved")
    here, there = (
        ffn_surgery.evaluate(each, original=original, data=data, tokens=300)
        for each in (converted, folder)
    )
    assert there.metrics["kl"] == here.metrics["kl"]
    assert not there.is_tuned
    assert not there.overlap_checked
    before = json.loads((converted / "report.json").read_text())
    report = ffn_surgery.export(folder, out)
    assert report.stages[0].after == before["stages"][0]["after"]
    assert report.plan.model_dump(mode="json") == before["plan"]
    assert str(original.parent) not in (converted / "config.json").read_text()


def test_a_tuned_model_is_compared_but_not_called_damaged(
    converted, original, data, tmp_path, capsys
):
    model = tiny.load(converted)
    for _ in range(10):
        tuned(model)
    folder = tiny.save(model, tmp_path / "tuned")
    result = ffn_surgery.evaluate(folder, original=original, data=data, tokens=300)
    assert result.is_tuned
    assert result.metrics["kl"] > 0.1
    assert "has lost" not in (said := capsys.readouterr().err)
    assert "damaged" not in said
    stage = ffn_surgery.recover(
        folder, tmp_path / "r", original=original, data=data, **tiny.BRIEF
    ).last_fit
    assert stage.weights_changed
    assert stage.after["kl"] < stage.before["kl"]


def test_without_its_original_a_model_is_measured_alone(converted_copy, data, out):
    result = ffn_surgery.evaluate(converted_copy, data=data, tokens=300, max="kl=1")
    assert result.without_original
    assert result.metrics["perplexity"] > 1
    assert "kl was not measured" in result.missed[0]
    with pytest.raises(SurgeryError, match="--label-weight 1"):
        ffn_surgery.recover(converted_copy, out, data=data, **tiny.BRIEF)
    stage = ffn_surgery.recover(
        converted_copy, out, data=data, label_weight=1, **tiny.BRIEF
    ).last_fit
    assert stage.without_original
    assert stage.after["label_loss"] < stage.before["label_loss"]
    assert not (work(out) / "original.json").exists()


def test_a_new_head_is_measured_trained_and_described_as_what_it_is(masked, tmp_path, out):
    model = tuned(
        CLASSIFIER.from_pretrained(masked / "converted", id2label=dict(enumerate(MOODS)), **TRUST)
    )
    model.save_pretrained(folder := tmp_path / "tuned")
    tiny.encoder_tokenizer().save_pretrained(folder)
    # As when the model is saved over a copy of the old folder.
    shutil.copy(masked / "converted/report.json", folder)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": text, "label": "glad"} for text in TEXTS])
    given = {"data": rows, "original": masked / "source"}
    assert "kl" not in ffn_surgery.evaluate(folder, **given, tokens=300).metrics
    assert assert_exports_as(model, folder, out, CLASSIFIER).plan.task == "classification"
    assert "masked language" not in (out / "README.md").read_text()
    stage = ffn_surgery.recover(folder, tmp_path / "more", **given, **tiny.BRIEF).last_fit
    assert stage.after["label_loss"] < stage.before["label_loss"]


def test_a_wrong_original_is_refused_even_for_a_new_head(masked, original, tmp_path):
    CLASSIFIER.from_pretrained(masked / "converted", **TRUST).save_pretrained(tmp_path)
    with pytest.raises(SurgeryError, match="not those"):
        ffn_surgery.evaluate(tmp_path, original=original)


@pytest.mark.parametrize("native", [False, True])
def test_more_words_and_fewer_layers(native, data, tmp_path, out):
    model = grafted(miniature("gpt_neox"), tmp_path / "custom")
    if native:
        ffn_surgery.export(tmp_path / "custom", tmp_path / "native", format="native")
        model = tiny.load(tmp_path / "native")
    model.resize_token_embeddings(400, mean_resizing=False)
    del model.base_model.layers[1]
    model.config.num_hidden_layers = 1
    folder = tiny.save(tuned(model), tmp_path / "tuned")
    assert ffn_surgery.evaluate(folder, data=data, tokens=300).metrics["perplexity"] > 1
    assert len(assert_exports_as(model, folder, out).plan.sites) == 1


def test_a_model_of_an_earlier_release_comes_back(data, tmp_path, out):
    model, original = tiny.load(ROOT / "tests/fixtures/format_4/recovered"), "format_1/original"
    folder = tiny.save(tuned(model), tmp_path / "tuned")
    given = {"data": data, "tokens": 300, "original": ROOT / "tests/fixtures" / original}
    assert ffn_surgery.evaluate(folder, **given).metrics["kl"] > 0
    assert assert_exports_as(model, folder, out).stages[-1].weights_changed


LLAMA = ["gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("model_type", "settings", "count"),
    [
        ("gpt_neox", {"target_modules": LLAMA}, 6),
        ("gpt_neox", {"target_modules": ["dense_h_to_4h", "dense_4h_to_h"]}, 6),
        ("gpt_neox", {"target_modules": "all-linear"}, 6),
        ("gpt_neox", {"target_modules": r".*mlp\.(gate|up|down)_proj"}, 6),
        ("gpt_neox", {"target_modules": LLAMA, "layers_to_transform": [1]}, 3),
        ("gpt_neox", {"target_modules": LLAMA, "exclude_modules": ["dense_4h_to_h"]}, 4),
        ("gpt_neox", {}, 0),
        ("gpt2", {"target_modules": ["down_proj"]}, 2),
        ("phi", {}, 6),
        ("nemotron", {"target_modules": ["up_proj"]}, 2),
    ],
)
def test_the_usual_lora_recipes_reach_the_blocks(model_type, settings, count, tmp_path):
    model = grafted(miniature(model_type), tmp_path / "custom")
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    assert sum(".mlp." in name for name in adapted.targeted_module_names) == count


def test_an_adapter_is_merged(converted, original, data, tmp_path, out):
    base = shutil.copytree(converted, tmp_path / "base")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn", *LLAMA])
    model = tuned(peft.get_peft_model(tiny.load(base), settings))
    model.save_pretrained(adapter := tmp_path / "adapter")
    before = contents(adapter)
    assert assert_exports_as(model, adapter, out).stages[-1].weights_changed

    base.rename(tmp_path / "moved")
    with pytest.raises(SurgeryError, match="Give --base"):
        ffn_surgery.evaluate(adapter)
    given = {"data": data, "original": original, "base": tmp_path / "moved"}
    kls = [
        ffn_surgery.evaluate(adapter, **given, tokens=300).metrics["kl"],
        ffn_surgery.evaluate(out, **given | {"base": None}, tokens=300).metrics["kl"],
    ]
    assert kls[0] == kls[1]
    job = {
        "converted": adapter,
        "out": tmp_path / "more",
        "batch_tokens": 128,
        **given,
        **tiny.BRIEF,
    }
    do(job | {"stop_after": 2})
    assert do(job).last_fit.training.steps > 2
    assert not weights(job["out"]).equal(weights(out))
    assert contents(adapter) == before


def test_an_adapter_brings_its_head_and_its_words(masked, tmp_path, out):
    model = CLASSIFIER.from_pretrained(masked / "converted", num_labels=3, **TRUST)
    model.resize_token_embeddings(400, mean_resizing=False)
    lora = {"task_type": "SEQ_CLS", "target_modules": ["query", *LLAMA]}
    peft.get_peft_model(
        CLASSIFIER.from_pretrained(masked / "converted", **TRUST), peft.LoraConfig(**lora)
    ).save_pretrained(tmp_path / "lacking")
    with pytest.raises(SurgeryError, match=r"pooler\.dense\.weight was random"):
        ffn_surgery.export(tmp_path / "lacking", out)
    model = tuned(peft.get_peft_model(model, peft.LoraConfig(**lora, modules_to_save=["pooler"])))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_exports_as(model, tmp_path / "adapter", out, CLASSIFIER)
    assert json.loads((out / "config.json").read_text())["vocab_size"] == 400


def test_classes_that_were_only_renamed_are_still_compared(tmp_path, out):
    source, options = kinds.checkpoint("sentiment", tmp_path)
    ffn_surgery.convert(source, out, **options, **tiny.BRIEF)
    edit_json(out / "config.json", id2label={0: "sad", 1: "glad"}, label2id={"sad": 0, "glad": 1})
    assert "kl" in ffn_surgery.evaluate(out, **options, tokens=200).metrics
    tuned(CLASSIFIER.from_pretrained(out, **TRUST)).save_pretrained(out)
    assert "kl" not in ffn_surgery.evaluate(out, **options, tokens=200).metrics
