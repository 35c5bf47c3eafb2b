"""Exports in the tools that their users have."""

import json

import datasets
import kinds
import numpy as np
import onnxruntime
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import ffn_surgery
from ffn_surgery import SurgeryError

TEXTS = kinds.short_texts(8, seed=5)


def convert(name, folder):
    source, options = kinds.checkpoint(name, folder)
    ffn_surgery.convert(source, folder / "out", **options, **kinds.QUICK)
    return str(source), str(folder / "out"), options["data"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return convert("sentiment", tmp_path_factory.mktemp("classifier"))[1]


def load_classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, trust_remote_code=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "given"),
    [
        ("sentiment", "text-classification", "bada kulo"),
        ("masked", "fill-mask", "bada [MASK] kulo"),
        ("entities", "token-classification", "bada kulo mife zo"),
        ("photos", "image-classification", None),
    ],
)
def test_pipeline(name, task, given, tmp_path):
    *folders, data = convert(name, tmp_path)
    settings = {"ignore_labels": []} if name == "entities" else {}
    old, new = (
        transformers.pipeline(task, f, trust_remote_code=True, **settings)(
            given or str(data / "0.png")
        )
        for f in folders
    )
    assert new[0].keys() == old[0].keys()
    assert new[0]["score"] == pytest.approx(old[0]["score"], rel=0.1)
    assert new[0]["score"] != old[0]["score"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "include_prompt"),
    [("mean", True), ("mean", False), ("cls", True), ("weightedmean", True)],
)
def test_a_sentence_transformer_keeps_its_modules_pooling_and_prompts(
    pooling, include_prompt, tmp_path, out
):
    bare, options = kinds.checkpoint("encoder", tmp_path)
    parts = [
        modules.Transformer(str(bare), max_seq_length=40),
        modules.Pooling(32, pooling, include_prompt=include_prompt),
        modules.Dense(32, 16),
        modules.Normalize(),
    ]
    original = SentenceTransformer(
        modules=parts, prompts={"query": "ba ku: "}, default_prompt_name="query"
    )
    original.save(str(tmp_path / "st"), create_model_card=False)
    if not include_prompt:
        # As most published models have it.
        dense = tmp_path / "st/2_Dense/model.safetensors"
        torch.save(load_file(dense), dense.with_name("pytorch_model.bin"))
        dense.unlink()
    report = ffn_surgery.convert(tmp_path / "st", out, **options, **kinds.QUICK)
    assert report.plan.task == "sentence embedding"

    converted = SentenceTransformer(str(out), trust_remote_code=True)
    assert (converted.prompts["query"], converted.max_seq_length, len(converted)) == (
        "ba ku: ",
        40,
        4,
    )
    distance = 1 - (converted.encode(TEXTS) * original.encode(TEXTS)).sum(1).astype(float).mean()
    rows = kinds.write_csv(tmp_path / "a.csv", [{"text": text} for text in TEXTS])
    assert ffn_surgery.evaluate(out, data=rows).metrics["cosine_distance"] == pytest.approx(
        distance, rel=0.05, abs=2e-7
    )


def test_a_module_path_that_leaves_the_folder_is_refused(tmp_path, out):
    source, options = kinds.checkpoint("encoder", tmp_path)
    (source / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "../other"}]))
    with pytest.raises(SurgeryError, match="not the name of a folder"):
        ffn_surgery.convert(source, out, **options)


def test_cross_encoder(tmp_path):
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    old, new = (
        CrossEncoder(f, trust_remote_code=True).predict(pairs)
        for f in convert("reranker", tmp_path)[:2]
    )
    assert 0 < np.abs(new - old).max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_trainer_with_and_without_a_lora(lora, classifier, tmp_path):
    model, tokenizer = (
        load_classifier(classifier),
        transformers.AutoTokenizer.from_pretrained(classifier),
    )
    if lora:
        settings = peft.LoraConfig(
            task_type="SEQ_CLS", target_modules=["query", "gate_proj", "up_proj"]
        )
        model = peft.get_peft_model(model, settings)
    rows = datasets.Dataset.from_list([{**tokenizer(text), "label": 1} for text in TEXTS])
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=4,
        learning_rate=3e-3,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    before = trainer.evaluate(rows)["eval_loss"]
    trainer.train()
    assert trainer.evaluate(rows)["eval_loss"] < before
    trainer.save_model(tmp_path / "tuned")

    if lora:
        again = peft.PeftModel.from_pretrained(
            load_classifier(classifier), tmp_path / "tuned"
        ).merge_and_unload()
    else:
        again = load_classifier(tmp_path / "tuned")
    assert torch.allclose(again(tiny.ids()).logits, model.eval()(tiny.ids()).logits, atol=1e-5)


@pytest.mark.slow
def test_onnx(classifier, tmp_path):
    model, ids = load_classifier(classifier), tiny.ids()
    torch.onnx.export(model, (ids,), tmp_path / "a.onnx", input_names=["ids"], verbose=False)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"ids": ids.numpy()})
    assert np.allclose(logits, model(ids).logits.detach(), atol=1e-5)
