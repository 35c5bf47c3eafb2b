import re
from itertools import islice
from types import SimpleNamespace

import kinds
import pytest
import tiny
import torch
from clusters import after_step, logged, work
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ffn_surgery
from ffn_surgery.data.row_dataset import RowDataset
from ffn_surgery.data.windows import training_windows
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime import progress
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.training.objective import Objective

SETTINGS = {"tokens": 10_900, "held_out_tokens": 1000, "batch_tokens": 256, "max_length": 32}
SETTINGS |= {"learning_rate": 3e-4, "evaluations": 2, "device": "cpu"}


def test_a_run_that_only_does_harm_returns_the_starting_model(converted, data, out):
    settings = SETTINGS | {"learning_rate": 0.5, "tokens": 2000}
    stage = ffn_surgery.recover(converted, out, data=data, **settings).stages[-1]
    assert stage.before.items() < stage.after.items()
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
    assert report.stages[-1].before.items() < report.stages[-2].after.items()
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
    assert len(losses) == stage.training.steps == 44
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
    assert {*lengths} == {32}
    assert not work(out).exists()


@pytest.mark.slow
def test_small_steps_add_up_in_bfloat16_and_the_figure_is_of_the_saved_weights(
    converted, data, tmp_path
):
    ffn_surgery.export(converted, tmp_path / "half", dtype="bfloat16")
    ffn_surgery.export(tmp_path / "half", tmp_path / "full", dtype="float32")
    gains = {}
    for name in ("half", "full"):
        out = tmp_path / f"{name} recovered"
        settings = SETTINGS | {"learning_rate": None}
        stage = ffn_surgery.recover(tmp_path / name, out, data=data, **settings).stages[-1]
        again = ffn_surgery.recover(out, tmp_path / f"{name} again", data=data, **settings)
        assert again.stages[-1].before.items() < stage.after.items()
        gains[name] = stage.before["kl"] - stage.after["kl"]
    assert gains["half"] > 0.9 * gains["full"] > 0


@pytest.mark.slow
def test_only_the_mlps_of_a_step_run_in_bfloat16(converted, data, out):
    def watch(loop):
        for who in (loop.trainer.student, loop.trainer.teacher):
            for name, module in who.layers[0].named_modules():
                if name in ("attn.c_attn", "mlp.c_fc.gate_proj"):
                    module.register_forward_hook(
                        lambda _, __, y, name=name: seen.add((name, y.dtype, y.requires_grad))
                    )

    seen = set()
    with after_step(1, watch):
        report = ffn_surgery.recover(
            converted, out, data=data, mlp_precision="bfloat16", **SETTINGS
        )
    assert seen == {
        ("attn.c_attn", torch.float32, True),
        ("attn.c_attn", torch.float32, False),
        ("mlp.c_fc.gate_proj", torch.bfloat16, True),
        ("mlp.c_fc.gate_proj", torch.float32, False),
    }
    assert report.stages[-1].after["kl"] < report.stages[-1].before["kl"]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(kinds.KINDS))
def test_every_kind_of_model_spends_a_budget_beyond_its_data(name, tmp_path, out, monkeypatch):
    def note(self, batch, *others):
        changed.append(any(map(differ, augmented(self, batch, *others).values(), batch.values())))
        return augmented(self, batch, *others)

    def differ(new, old):
        return torch.is_tensor(new) and new.shape == old.shape and not new.equal(old)

    source, options = kinds.checkpoint(name, tmp_path)
    quick = kinds.QUICK | {"tokens": 800, "epochs": 0.1}
    ffn_surgery.convert(source, tmp_path / "converted", **options, **quick)
    changed, augmented, candidates = [], RowTask.augmented, RowDataset._candidates
    monkeypatch.setattr(RowTask, "augmented", note)
    monkeypatch.setattr(RowDataset, "_candidates", lambda *given: islice(candidates(*given), 120))
    options |= {"tokens": 8000, "held_out_tokens": 64, "evaluations": 1, "device": "cpu"}
    stage = ffn_surgery.recover(tmp_path / "converted", out, **options).stages[-1]
    # Targets that the original writes come on top.
    assert 7000 < stage.tokens < (16_000 if name == "no targets" else 10_000)
    assert stage.training.learning_rate > 0
    assert any(changed)


@pytest.mark.slow
@pytest.mark.parametrize(("sharpness", "rough"), [(1, "The layers'"), (300, "The MLPs'")])
def test_attention_is_in_bfloat16_only_if_it_bears_that(
    sharpness, rough, data, tmp_path, out, capsys
):
    model = tiny.model("gpt2", n_embd=128, n_inner=256, n_layer=1, initializer_range=0.02)
    model.transformer.h[0].attn.c_attn.weight.data *= sharpness
    source, options = tiny.save(model, tmp_path / "source"), tiny.BRIEF | {"data": data}
    ffn_surgery.convert(source, tmp_path / "converted", **options)
    ffn_surgery.recover(tmp_path / "converted", out, mlp_precision="bfloat16", **options)
    assert f"{rough} linears run in bf16" in capsys.readouterr().err


@pytest.mark.parametrize(("length", "share"), [(256, 0.2), (512, 0.06)])
def test_only_a_narrow_model_trains_on_fewer_long_windows(length, share):
    windows = training_windows(SimpleNamespace(packs_text=True, length=length), features=32)
    assert 1 - sum(each for _, each in windows) == pytest.approx(share)


@pytest.mark.parametrize("tied", [True, False])
def test_words_are_trained_unless_they_are_the_head(tied, data, tmp_path, out):
    source = tiny.save(tiny.model("gpt2", tie_word_embeddings=tied), tmp_path / "source")
    ffn_surgery.convert(source, tmp_path / "converted", data=data, **tiny.BRIEF)
    ffn_surgery.recover(tmp_path / "converted", out, data=data, **tiny.BRIEF | {"tokens": 4000})
    before, after = (tiny.load(each).transformer for each in (tmp_path / "converted", out))
    assert not after.ln_f.weight.equal(before.ln_f.weight)
    assert after.wte.weight.equal(before.wte.weight) == tied
