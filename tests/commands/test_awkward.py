"""Checkpoints, data and paths as people really have them."""

import json
import os
import shutil
import subprocess
import sys

import kinds
import pytest
import tiny
import torch
import transformers
from clusters import weights
from helpers import contents, edit_json, python, write_jsonl
from tiny import BRIEF

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.data import json_rows, lines
from ffn_surgery.data.lines import CHARACTERS_AT_ONCE
from ffn_surgery.exporting.output import Output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "dtype", "vocabulary"), [(True, torch.float16, 391), (False, torch.bfloat16, 448)]
)
def test_a_whole_job_on_an_awkward_checkpoint(tied, dtype, vocabulary, data, tmp_path):
    model = tiny.model("gpt2", tie_word_embeddings=tied, pad_token_id=None)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    source = tiny.save(model.to(dtype), tmp_path / "my model (é) [1]", max_shard_size="40KB")
    assert tiny.tokenizer().pad_token is None
    (source / "onnx").mkdir()
    for name in ("pytorch_model.bin", "optimizer.pt", "onnx/model.onnx", "old.safetensors"):
        (source / name).write_bytes(b"not weights")
    for path in (*source.rglob("*"), source):
        path.chmod(path.stat().st_mode & ~0o222)
    before, out = contents(source), tmp_path / "new folder" / "the result [2]"

    report = ffn_surgery.run(write_config(tmp_path), model=source, out=out, data=data)
    assert contents(source) == before
    assert not any(data == b"not weights" for data in contents(out).values())
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    loaded = tiny.load(out)
    assert (loaded.dtype, len(loaded.lm_head.weight)) == (dtype, vocabulary)
    assert (loaded.lm_head.weight is loaded.transformer.wte.weight) == tied
    assert 0 < tiny.kl(model.float(), loaded.float()) < 0.05
    assert len(report.last_fit.samples) == 3


def write_config(folder):
    (folder / "job.yaml").write_text(json.dumps(BRIEF | {"evaluations": 1}))
    return folder / "job.yaml"


@pytest.mark.slow
def test_a_cached_hub_model_converts_offline_and_another_is_refused(original, data, tmp_path, out):
    commit, cached = "c" * 40, tmp_path / "cache/models--someone--model"
    snapshot = shutil.copytree(original, cached / "snapshots" / commit)
    (snapshot / "README.md").write_text("---\nlicense: mit\n---\n")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cached.parent)}
    command = "-m", "ffn_surgery", "run", "--config", write_config(tmp_path), "--data", data

    python(*command, "--model", "someone/model", "--out", out, env=offline)
    header = (out / "README.md").read_text().split("---")[1]
    assert "base_model: someone/model\n" in header
    assert "license: mit\n" in header
    assert f"--revision {commit}" in (out / "README.md").read_text()
    assert not any(str(tmp_path).encode() in data for data in contents(out).values())
    other = "--model", "someone/else", "--out", tmp_path / "other"
    done = python(*command, *other, env=offline, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "Cannot find the model someone/else" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_very_long_row_is_read_only_at_its_ends(side, tmp_path, out, monkeypatch):
    source, _ = kinds.checkpoint("sentiment", tmp_path)
    edit_json(source / "tokenizer_config.json", truncation_side=side)
    short, long = tiny.sentences(60), " ".join(tiny.sentences(500, 1))
    sizes, call = [], transformers.PreTrainedTokenizerFast.__call__

    def watched(self, text, *others, **settings):
        sizes.append(len(text))
        return call(self, text, *others, **settings)

    def measured(row):
        rows = [{"text": text} for text in (*short, row)]
        return ffn_surgery.evaluate(out, data=write_jsonl(tmp_path / "a.jsonl", rows))

    ffn_surgery.convert(source, out, data=tmp_path / "rows.csv", **BRIEF, epochs=0.1)
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "__call__", watched)
    once, often = measured(long), measured(" ".join([long] * 60))
    assert max(sizes) == 2 * CHARACTERS_AT_ONCE
    assert often.truncated_rows == once.truncated_rows > 0
    assert often.metrics["kl"] == pytest.approx(once.metrics["kl"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "word " * 300, "a line of over 1,000"),
        ("a.csv", "text,label\n" + "word " * 300 + ",1", "a line of over 1,000"),
        ("a.json", json.dumps(["word"] * 300, indent=1), "one JSON value of over 1,000"),
    ],
    ids=["txt", "csv", "json"],
)
def test_what_is_too_large_to_read_at_once_is_refused(
    name, content, cause, original, tmp_path, out, monkeypatch
):
    for module in (lines, json_rows):
        monkeypatch.setattr(module, "LONGEST_ROW", 1000)
    (tmp_path / name).write_text(content)
    with pytest.raises(SurgeryError, match=cause):
        ffn_surgery.convert(original, out, data=tmp_path / name)


@pytest.mark.slow
def test_of_two_runs_on_one_out_one_wins_whole(original, data, tmp_path, out):
    command = [sys.executable, "-m", "ffn_surgery", "convert", original, out, "--data", data]
    command += ["--config", write_config(tmp_path), "--seed"]
    runs = [subprocess.Popen([*command, seed], stderr=subprocess.PIPE, text=True) for seed in "01"]
    errors = [run.communicate(timeout=200)[1] for run in runs]
    codes = [run.returncode for run in runs]
    assert sorted(codes) == [0, 1]
    assert any(cause in errors[codes.index(1)] for cause in ("Another run", "already holds files"))
    ffn_surgery.convert(original, tmp_path / "alone", data=data, seed=codes.index(0), **BRIEF)
    torch.testing.assert_close(weights(out), weights(tmp_path / "alone"), atol=1e-4, rtol=0)


def test_an_out_that_was_filled_since_it_was_checked_is_refused(converted, out):
    output = Output.checked(str(out))
    shutil.copytree(converted, out)
    with pytest.raises(SurgeryError, match="already holds files"), output.claimed():
        pass


def test_the_budget_is_met_when_images_are_smaller_than_the_config_says(tmp_path, out):
    source, options = kinds.checkpoint("backbone", tmp_path)
    edit_json(source / "preprocessor_config.json", size={"height": 16, "width": 32})
    stage = ffn_surgery.convert(source, out, **options, tokens=512, held_out_tokens=64, epochs=0.1)
    assert stage.last_fit.tokens > 256
