import re

import pytest
import tiny
import torch
from clusters import logged, work
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ffn_surgery
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime import progress
from ffn_surgery.runtime.distributed import ONE_PROCESS
from ffn_surgery.training.objective import Objective
from ffn_surgery.training.optimizer import ShardedAdam, clip_gradients

SETTINGS = {"tokens": 10_900, "held_out_tokens": 1000, "batch_tokens": 256, "max_length": 32}
SETTINGS |= {"learning_rate": 3e-4, "evaluations": 2, "device": "cpu"}


def test_a_run_that_only_does_harm_returns_the_starting_model(converted, data, out):
    settings = SETTINGS | {"learning_rate": 0.5, "tokens": 2000}
    stage = ffn_surgery.recover(converted, out, data=data, **settings).stages[-1]
    assert stage.after == stage.before
    assert (out / "model.safetensors").read_bytes() == (
        converted / "model.safetensors"
    ).read_bytes()


@pytest.mark.slow
def test_the_default_rate_lowers_the_kl(converted, data, out):
    settings = SETTINGS | {"learning_rate": None}
    stage = ffn_surgery.recover(converted, out, data=data, **settings).stages[-1]
    assert stage.after["kl"] < stage.before["kl"]


@pytest.mark.slow
def test_recovery_keeps_the_dtype_and_can_be_repeated(converted, data, tmp_path):
    ffn_surgery.export(converted, tmp_path / "half", dtype="bfloat16")
    ffn_surgery.recover(tmp_path / "half", tmp_path / "once", data=data, **SETTINGS)
    report = ffn_surgery.recover(tmp_path / "once", tmp_path / "twice", data=data, **SETTINGS)
    assert [stage.command for stage in report.stages] == ["convert", "export", "recover", "recover"]
    # What the first run reported is what it saved.
    assert report.stages[-1].before == report.stages[-2].after
    assert tiny.load(tmp_path / "twice").dtype == torch.bfloat16


@pytest.mark.slow
def test_an_original_that_was_moved_and_resharded_is_accepted(converted_copy, original, data, out):
    moved = tiny.save(tiny.load(original), out.with_name("moved"), max_shard_size="50KB")
    ffn_surgery.recover(converted_copy, out, original=moved, data=data, **SETTINGS)
    assert ffn_surgery.evaluate(out, data=data, tokens=500).tokens == 500


@pytest.mark.slow
def test_the_log_and_a_tracker_hold_every_step(converted, data, out, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    report = ffn_surgery.recover(converted, out, data=data, tracker="tensorboard", **SETTINGS)
    stage, losses = report.stages[-1], logged(out)
    assert len(losses) == stage.training.steps == 43
    assert logged(out, "held_out", "kl") == [point.kl for point in stage.curve]
    assert logged(out, name="seconds_left")[-1] == 0
    assert re.search(r"at [\d,]+ tokens/s: 5\d%, 0:00:\d\d remaining", capsys.readouterr().err)
    events = EventAccumulator(str(work(out) / "ffn_surgery")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses)


@pytest.mark.filterwarnings("ignore:`log_with")
def test_a_tracker_that_is_not_installed_is_refused(converted, out, monkeypatch):
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", list)
    with pytest.raises(ffn_surgery.SurgeryError, match="pip install wandb"):
        ffn_surgery.recover(converted, out, tracker="wandb")


def test_the_longest_batch_is_tried_before_anything_is_saved(converted, data, out, monkeypatch):
    def too_long(self, model, batch, unit):
        lengths.append(batch.mask.shape[1])
        raise torch.OutOfMemoryError

    lengths = []
    monkeypatch.setattr(Objective, "loss", too_long)
    monkeypatch.setitem(vars(RECIPE), "short_windows", ((8, 0.45), (16, 0.35)))
    with pytest.raises(ffn_surgery.SurgeryError, match="--activation-checkpointing"):
        ffn_surgery.recover(converted, out, data=data, **SETTINGS)
    assert lengths == [32]
    assert not work(out).exists()


def test_the_optimizer_is_torchs_adam_with_clipping():
    torch.manual_seed(0)
    ours = {
        "matrix": torch.nn.Parameter(torch.randn(5, 3)),
        "idle": torch.nn.Parameter(torch.ones(2)),
    }
    theirs = torch.nn.Parameter(ours["matrix"].detach().clone())
    optimizer, adam = (
        ShardedAdam(ours.values(), 0.01),
        torch.optim.Adam([theirs], 0.01, (0.9, 0.99)),
    )
    for _ in range(20):
        theirs.grad = torch.randn(5, 3) * torch.rand(())
        ours["matrix"].grad = theirs.grad.clone()
        clip_gradients(ours.values(), ONE_PROCESS)
        optimizer.step()
        torch.nn.utils.clip_grad_norm_(theirs, 1)
        adam.step()
    torch.testing.assert_close(ours["matrix"], theirs)
    assert ours["idle"].tolist() == [1, 1]
