import json

import pytest
import tiny
import torch
import transformers
from helpers import contents, write_jsonl
from safetensors.torch import load_file

import ffn_surgery
from ffn_surgery.modeling_swiglu import graft

ARCHITECTURES = {
    "gpt2": {},
    "gpt_neox": {},
    "gptj": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gpt_bigcode": {},
    "opt": {},
    "bloom": {},
    "falcon": {},
    "phi": {},
    "mpt": {"max_seq_len": 64},
    "starcoder2": {},
    "codegen": {},
    "xglm": {},
    "biogpt": {},
    "ctrl": {},
    "openai-gpt": {},
    "persimmon": {},
    "nemotron": {},
    "arcee": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture_converts_loads_and_generates(model_type, data, tmp_path, out):
    model = tiny.model(model_type, **ARCHITECTURES[model_type])
    report = ffn_surgery.convert(tiny.save(model, tmp_path / "model"), out, data=data, **tiny.QUICK)
    assert len(report.plan.sites) == 2
    assert not report.plan.skipped

    loaded = tiny.load(out)
    assert loaded.num_parameters() == report.plan.parameters_after
    assert loaded.num_parameters() == pytest.approx(model.num_parameters(), rel=0.005)
    assert loaded.generate(tiny.ids(), min_new_tokens=3, max_new_tokens=3).shape == (2, 19)

    unfitted = tiny.model(model_type, **ARCHITECTURES[model_type])
    for site in report.plan.sites:
        graft(unfitted, site.spec())
    assert tiny.kl(model, loaded) < 0.35 * tiny.kl(model, unfitted)


@pytest.mark.slow
def test_without_data_the_model_writes_its_own_and_the_seed_decides(original, tmp_path):
    def weights(name, seed):
        report = ffn_surgery.convert(original, tmp_path / name, seed=seed, **tiny.QUICK)
        (stage,) = report.stages
        assert (stage.tokens, stage.held_out_tokens) == (3000, 256)
        assert "sampled" in stage.data
        assert stage.after["kl"] < 0.05
        return (tmp_path / name / "model.safetensors").read_bytes()

    assert weights("a", 0) == weights("b", 0) != weights("c", 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_sharded_source_keeps_its_dtype_and_its_other_weights(dtype, data, tmp_path, out):
    model = tiny.model("gpt_neox").to(dtype)
    source = tiny.save(model, tmp_path / "a model", max_shard_size="30KB")
    (source / "pytorch_model.bin").write_bytes(b"left over")
    (source / "LICENSE").write_text("terms")
    before = contents(source)
    ffn_surgery.convert(source, out, data=data, **tiny.QUICK)

    assert contents(source) == before
    assert (out / "LICENSE").read_text() == "terms"
    assert not list(out.glob("*.bin"))
    (weights,) = out.glob("*.safetensors*")
    assert {tensor.dtype for tensor in load_file(weights).values()} == {dtype}
    loaded = tiny.load(out).state_dict()
    for name, tensor in model.state_dict().items():
        assert ".mlp." in name or torch.equal(tensor, loaded[name])


def test_the_output_is_safe_to_publish(converted, original, data):
    assert {path.name for path in converted.iterdir()} == {
        "README.md",
        "chat_template.jinja",
        "composed_swiglu.py",
        "lora_swiglu.py",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "modeling_swiglu.py",
        "report.html",
        "report.json",
        "swiglu_classes.py",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    for content in contents(converted).values():
        assert not any(str(path.parent).encode() in content for path in (original, data))
    report = json.loads((converted / "report.json").read_text())
    assert report["format_version"] == 3
    assert report["origin"]["name"] is None
    assert len(report["origin"]["weights_sha256"]) == 64


def test_repeated_rows_count_once(original, tmp_path, out):
    rows = [{"text": text} for text in tiny.sentences(60)] * 50
    data = write_jsonl(tmp_path / "repeats.jsonl", rows)
    (stage,) = ffn_surgery.convert(
        original, out, data=data, **tiny.QUICK | {"tokens": 10**5}
    ).stages
    assert stage.tokens < 3000
    assert stage.after["kl"] < 0.05


def test_an_empty_out_is_used(original, data, out):
    out.mkdir()
    ffn_surgery.convert(original, out, data=data, **tiny.QUICK)
    assert (out / "model.safetensors").is_file()


def test_an_interrupted_run_leaves_only_its_finished_steps(original, data, out, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("ffn_surgery.surgery.distil.fit_block", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ffn_surgery.convert(original, out, data=data, **tiny.QUICK)
    assert [path.name for path in out.parent.glob("*/*")] == ["finished_steps"]
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.network
def test_a_pretrained_model_from_the_hub_still_writes_english(out):
    name = "EleutherAI/pythia-14m"
    report = ffn_surgery.convert(name, out, tokens=4096, held_out_tokens=256, max_length=64)
    assert (report.origin.name, len(report.origin.revision)) == (name, 40)
    assert not out.with_name("out.work").exists()

    text = "The old town lies on the north bank of the river, and most of its houses are of stone."
    ids = transformers.AutoTokenizer.from_pretrained(out)(text, return_tensors="pt").input_ids
    before, after = (tiny.load(m, dtype="float32")(ids, labels=ids).loss for m in (name, out))
    assert after < before + 1
    assert ffn_surgery.evaluate(out, tokens=256, max_length=64).metrics["kl"] < 1
