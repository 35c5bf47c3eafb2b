"""Run with `pytest -m gpu`. These need no network."""

import json

import pytest
import tiny
import torch
from clusters import do, launch_jobs, logged
from helpers import flags, python

import ffn_surgery
from ffn_surgery.models import streaming

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_is_used_by_default_and_matches_the_cpu(dtype, tmp_path, capsys):
    source = tiny.save(tiny.model("gpt_neox").to(dtype), tmp_path / "source")
    torch.cuda.reset_peak_memory_stats()
    on_gpu = ffn_surgery.convert(source, tmp_path / "gpu", **tiny.QUICK | {"device": None})
    assert torch.cuda.max_memory_allocated() > 10**6
    assert "will be slower" not in capsys.readouterr().err
    on_cpu = ffn_surgery.convert(source, tmp_path / "cpu", **tiny.QUICK)
    assert on_gpu.stages[0].after["kl"] == pytest.approx(on_cpu.stages[0].after["kl"], rel=0.25)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
def test_weights_that_do_not_fit_are_streamed(name, tmp_path, monkeypatch, capsys):
    source, options = (
        tiny.save(tiny.model(name), tmp_path / "source"),
        tiny.QUICK | {"device": None},
    )
    whole = ffn_surgery.convert(source, tmp_path / "whole", **options)
    monkeypatch.setattr(streaming, "free_memory", lambda device: 50_000)
    streamed = ffn_surgery.convert(source, tmp_path / "streamed", **options)
    assert "sent there" in capsys.readouterr().err
    assert streamed.stages[0].after["kl"] == pytest.approx(whole.stages[0].after["kl"], rel=0.1)


@pytest.fixture
def job(tmp_path):
    """The model writes its own text."""
    source = tiny.save(tiny.model("gpt_neox"), tmp_path / "source")
    ffn_surgery.convert(source, tmp_path / "converted", **tiny.QUICK | {"device": "cuda"})
    settings = {"tokens": 40_000, "max_length": 32, "learning_rate": 2e-4, "accumulation": 1}
    return {"converted": tmp_path / "converted", "device": "cuda", **settings}


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("extras", ["", "--activation-checkpointing --compile --hidden-weight 1"])
def test_recovery_on_a_gpu_lowers_the_kl(precision, extras, job, out):
    launcher = f"-m accelerate.commands.launch --num_processes 1 --mixed_precision {precision}"
    command = "-m", "ffn_surgery", "recover", job.pop("converted"), out, "--json"
    done = python(*launcher.split(), *command, *flags(job), *extras.split())
    stage = json.loads(done.stdout)["stages"][-1]
    assert stage["after"]["kl"] < stage["before"]["kl"]


def test_a_run_on_a_gpu_resumes(job, tmp_path, out):
    for options in ({"out": tmp_path / "whole"}, {"out": out, "stop_after": 20}, {"out": out}):
        do(job | options)
    assert logged(out, "start", "step") == [0, 20]
    assert logged(out) == pytest.approx(logged(tmp_path / "whole"), rel=0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("config", ["ddp", "fsdp2"])
def test_two_gpus_match_one(config, job, tmp_path, out):
    launch_jobs(config, [job | {"out": out}], tmp_path, gpus=True)
    do(job | {"out": tmp_path / "alone", "accumulation": 2})
    assert logged(out, "start", "processes") == [2]
    assert logged(out) == pytest.approx(logged(tmp_path / "alone"), rel=0.02)


@pytest.mark.parametrize("name", ["sentiment", "translation", "photos", "speech"])
def test_other_kinds_of_model_run_on_a_gpu(name, tmp_path, out):
    for library in ("PIL", "soundfile", "soxr", "jiwer", "sacrebleu"):
        pytest.importorskip(library)
    import kinds

    source, options = kinds.checkpoint(name, tmp_path)
    ffn_surgery.convert(source, out, **options, **kinds.QUICK | {"device": "cuda"})
    on_gpu, on_cpu = (
        ffn_surgery.evaluate(out, **options, tokens=700, device=d) for d in ("cuda", "cpu")
    )
    assert on_gpu.metrics["kl"] == pytest.approx(on_cpu.metrics["kl"], rel=0.1, abs=1e-5)
