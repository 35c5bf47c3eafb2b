import tiny
import torch

import ffn_surgery

SETTINGS = {"tokens": 10_900, "held_out_tokens": 1000, "batch_tokens": 256, "max_length": 32}
SETTINGS |= {"learning_rate": 3e-4, "evaluations": 2, "device": "cpu"}


def test_a_run_that_only_does_harm_returns_the_starting_model(converted, data, out):
    settings = SETTINGS | {"learning_rate": 0.5, "tokens": 2000}
    stage = ffn_surgery.recover(converted, out, data=data, **settings).stages[-1]
    assert stage.after == stage.before
    assert (out / "model.safetensors").read_bytes() == (
        converted / "model.safetensors"
    ).read_bytes()


def test_the_default_rate_lowers_the_kl(converted, data, out):
    settings = SETTINGS | {"learning_rate": None}
    stage = ffn_surgery.recover(converted, out, data=data, **settings).stages[-1]
    assert stage.after["kl"] < stage.before["kl"]


def test_recovery_keeps_the_dtype_and_can_be_repeated(converted, data, tmp_path):
    ffn_surgery.export(converted, tmp_path / "half", dtype="bfloat16")
    ffn_surgery.recover(tmp_path / "half", tmp_path / "once", data=data, **SETTINGS)
    report = ffn_surgery.recover(tmp_path / "once", tmp_path / "twice", data=data, **SETTINGS)
    assert [stage.command for stage in report.stages] == ["convert", "export", "recover", "recover"]
    # What the first run reported is what it saved.
    assert report.stages[-1].before == report.stages[-2].after
    assert tiny.load(tmp_path / "twice").dtype == torch.bfloat16


def test_an_original_that_was_moved_and_resharded_is_accepted(converted_copy, original, data, out):
    moved = tiny.save(tiny.load(original), out.with_name("moved"), max_shard_size="50KB")
    ffn_surgery.recover(converted_copy, out, original=moved, data=data, **SETTINGS)
    assert ffn_surgery.evaluate(out, data=data, tokens=500).tokens == 500
