"""Checkpoints as other tools leave them."""

import json
import pickle
import sys
import threading

import answers
import kinds
import pytest
import tiny
import torch
import transformers as tf
from helpers import contents, edit_json
from safetensors.torch import load_file, save_file

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main

BRIEF = tiny.BRIEF | {"epochs": 0.1}
ON_DISK = {"memory": "1MB"}


def stored(folder):
    return {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}


def rewrite(folder, change):
    weights = stored(folder)
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})
    return folder


def as_pickles(folder, form):
    weights = stored(folder)
    (folder / "model.safetensors").unlink()
    if form == "views":
        flat = torch.cat([t.T.flatten() if t.ndim == 2 else t for t in weights.values()])
        parts = flat.split([t.numel() for t in weights.values()])
        weights = {
            key: part.view(t.shape[::-1]).T if t.ndim == 2 else part
            for (key, t), part in zip(weights.items(), parts, strict=True)
        }
    if form == "sharded":
        shards = {
            key: f"pytorch_model-0000{1 + at % 2}-of-00002.bin" for at, key in enumerate(weights)
        }
        for shard in set(shards.values()):
            torch.save(
                {key: weights[key] for key in weights if shards[key] == shard}, folder / shard
            )
        index = {"metadata": {}, "weight_map": shards}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    else:
        name = "pytorch_model.fp32.bin" if form == "variant" else "pytorch_model.bin"
        torch.save(weights, folder / name)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, ON_DISK], ids=["in memory", "on disk"])
@pytest.mark.parametrize("form", ["plain", "sharded", "views", "variant"])
def test_pickled_tensors_convert_as_safetensors_do(
    form, options, original_copy, data, tmp_path, out
):
    wanted = ffn_surgery.convert(original_copy, tmp_path / "wanted", data=data, **BRIEF)
    before = contents(as_pickles(original_copy, form))
    report = ffn_surgery.convert(original_copy, out, data=data, **BRIEF, **options)
    assert report.origin.weights_sha256 == wanted.origin.weights_sha256
    assert tiny.kl(tiny.load(tmp_path / "wanted"), tiny.load(out)) < 1e-4
    assert not any(out.rglob("*.bin"))
    assert tiny.load(out).generation_config.temperature == 0.7
    if not options:
        ffn_surgery.recover(out, tmp_path / "recovered", data=data, **tiny.BRIEF)
    assert contents(original_copy) == before


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("form", ["plain", "sharded"])
@pytest.mark.parametrize("kind", ["code", "training state", "list", "damaged"])
def test_a_pickle_of_anything_but_tensors_is_refused(
    kind, form, original_copy, tmp_path, out, monkeypatch
):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path = max(as_pickles(original_copy, form).glob("*.bin"))
    weights = torch.load(path, weights_only=True)
    others = {"code": weights | {"x": Payload(tmp_path / "ran")}, "list": [*weights.values()]}
    torch.save(others.get(kind, {"state_dict": weights, "epoch": 3}), path)
    if kind == "damaged":
        path.write_bytes(path.read_bytes()[:999])
    cause = {"code": "could run code", "damaged": "is damaged"}.get(kind, "more than named tensors")
    with pytest.raises(SurgeryError, match=f"{path.name}.*{cause}"):
        ffn_surgery.convert(original_copy, out, **BRIEF)
    assert not (tmp_path / "ran").exists()


def test_torchs_first_format_is_read_safely_or_not_at_all(original_copy):
    path, weights = original_copy / "pytorch_model.bin", stored(original_copy)
    (original_copy / "model.safetensors").unlink()
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(SurgeryError, match=r"before torch 1\.6"):
            ffn_surgery.evaluate(original_copy, tokens=64)
    else:
        assert ffn_surgery.evaluate(original_copy, tokens=64).tokens == 64


def test_a_pickle_on_the_hub_starts_no_conversion_there(original_copy, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "cache/models--me--model"
    (repository / "snapshots").mkdir(parents=True)
    as_pickles(original_copy, "plain").rename(repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.modeling_utils.is_offline_mode", lambda: False)
    asked = threading.Event()
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *_, **__: asked.set())
    assert ffn_surgery.evaluate("me/model", revision=commit, tokens=64).tokens == 64
    assert not asked.wait(0.2)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["1GB", "30KB"])
@pytest.mark.parametrize("variant", ["fp16", "ema"])
def test_a_lone_variant_is_read(variant, size, data, tmp_path, out):
    source = tiny.save(
        tiny.model("gpt2").half(), tmp_path / "a", variant=variant, max_shard_size=size
    )
    ffn_surgery.convert(source, out, data=data, width=1, **BRIEF)
    assert {tensor.dtype for tensor in stored(out).values()} == {torch.float16}
    assert ffn_surgery.evaluate(out, data=data, tokens=500).metrics["kl"] < 0.005


def test_plain_weights_come_first_and_other_variants_are_not_guessed_at(original_copy, out):
    tiny.model("gpt2").half().save_pretrained(original_copy, variant="fp16")
    ffn_surgery.convert(original_copy, out, **BRIEF)
    assert {tensor.dtype for tensor in stored(out).values()} == {torch.float32}
    (original_copy / "model.safetensors").rename(original_copy / "model.ema.safetensors")
    (original_copy / "model.fp16.safetensors").rename(original_copy / "model.raw.safetensors")
    with pytest.raises(SurgeryError, match="only variants of its weights: ema, raw"):
        ffn_surgery.evaluate(original_copy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "exact", "options"),
    [
        ("sentiment", ("LayerNorm", "classifier", "0.intermediate.dense.bias"), {}),
        ("sentiment", ("LayerNorm", "1.output.dense"), ON_DISK),
        ("photos", ("layernorm", "attention.key", "0.intermediate.dense"), {}),
        ("translation", (".wo.",), {}),
    ],
)
def test_each_tensor_keeps_its_own_dtype(name, exact, options, tmp_path, out):
    def dtype_of(key):
        return torch.float32 if any(part in key for part in exact) else torch.bfloat16

    source, data = kinds.checkpoint(name, tmp_path)
    rewrite(source, lambda weights: {k: (t + 1e-4).to(dtype_of(k)) for k, t in weights.items()})
    edit_json(source / "config.json", dtype="bfloat16")
    ffn_surgery.convert(source, out, **data, **BRIEF, **options)
    old, new = stored(source), stored(out)
    untouched = [key for key in old if key in new and old[key].shape == new[key].shape]
    assert all(old[key].equal(new[key]) for key in untouched if "output.dense.bias" not in key)
    report = ffn_surgery.recover(out, tmp_path / "recovered", **data, **tiny.BRIEF)
    assert report.stages[1].before["kl"] == pytest.approx(report.stages[0].after["kl"], rel=1e-3)
    ffn_surgery.export(tmp_path / "recovered", tmp_path / "exported")
    for key, tensor in stored(tmp_path / "exported").items():
        assert tensor.dtype == dtype_of(key.replace(".gate_proj", "").replace(".up_proj", "")), key
    assert json.loads((tmp_path / "exported/config.json").read_text())["dtype"] == "bfloat16"
    ffn_surgery.export(out, tmp_path / "wide", dtype="float32")
    assert {tensor.dtype for tensor in stored(tmp_path / "wide").values()} == {torch.float32}


@pytest.mark.parametrize("options", [{}, ON_DISK], ids=["in memory", "on disk"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ffn_dim": 100}, r"layers\.0\.fc1\.\w+.* has the shape \[128.*gives \[100"),
        ({"vocab_size": 400}, r"embed_tokens\.weight.* has the shape \[384, 32\]"),
        ({"num_hidden_layers": 1}, r"holds model\.decoder\.layers\.1\..* no place"),
        ({"num_hidden_layers": 3}, r"lacks 16 of its weights, such as .*layers\.2"),
        ({"enable_bias": False}, r"holds model\.decoder\.layers\.0\.fc1\.bias"),
    ],
    ids=str,
)
def test_a_config_at_odds_with_the_weights_names_a_tensor(changes, message, options, tmp_path, out):
    source = tiny.save(tiny.model("opt"), tmp_path / "source")
    edit_json(source / "config.json", **changes)
    with pytest.raises(SurgeryError, match=message):
        ffn_surgery.convert(source, out, **BRIEF, **options)


def test_an_absent_pooler_is_no_fault_on_disk_either(data, tmp_path, out):
    source = answers.save(answers.bert(tf.BertModel), tmp_path / "source")
    rewrite(source, lambda weights: {k: t for k, t in weights.items() if "pooler" not in k})
    ffn_surgery.convert(source, out, data=data, **BRIEF, **ON_DISK)
    assert ffn_surgery.evaluate(out, data=data, tokens=500).metrics["cosine"] > 0.5


def test_one_quantised_tensor_is_named(original_copy, out):
    key = "transformer.h.1.attn.c_proj.weight"
    rewrite(original_copy, lambda weights: weights | {key: weights[key].to(torch.int8)})
    with pytest.raises(SurgeryError, match=f"{key} .* is quantised"):
        ffn_surgery.convert(original_copy, out, **BRIEF)


@pytest.mark.parametrize(
    "config",
    [
        {"architecture": "vit_tiny_patch16_224", "num_classes": 2, "pretrained_cfg": {}},
        {"model_type": "timm_wrapper", "architectures": ["TimmWrapperForImageClassification"]},
        {"model_type": "detr", "use_timm_backbone": True, "backbone": "resnet50"},
    ],
    ids=["timm's own", "wrapped", "as a backbone"],
)
def test_a_missing_package_is_named(config, tmp_path, capsys):
    if tf.utils.is_timm_available():
        pytest.skip("timm is installed")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["inspect", str(tmp_path)]) == 1
    assert "pip install timm" in capsys.readouterr().err


def test_a_package_that_a_metric_needs_is_named(tmp_path, monkeypatch):
    model, sentences = answers.tagger(tmp_path / "model")
    (tmp_path / "a.conll").write_text("\n".join(map(" ".join, sentences[0])))
    monkeypatch.setitem(sys.modules, "seqeval.metrics.sequence_labeling", None)
    with pytest.raises(SurgeryError, match="pip install seqeval"):
        ffn_surgery.evaluate(model, data=tmp_path / "a.conll")
