"""A recovery that is killed, stopped or starved of disk loses nothing."""

import json
import os
import resource
import shutil
import signal

import kinds
import pytest
import tiny
from clusters import after_step, do, launch_jobs, logged, weights, work
from helpers import ROOT, contents, edit_json, flags, python, write_jsonl

import ffn_surgery
from ffn_surgery import SurgeryError, cli

SETTINGS = {"tokens": 4000, "held_out_tokens": 300, "batch_tokens": 128, "max_length": 32}
SETTINGS |= {"learning_rate": 2e-4, "evaluations": 3, "device": "cpu"}


@pytest.fixture
def job(converted, data, out):
    return {"converted": converted, "out": out, "data": data, **SETTINGS}


@pytest.fixture
def stopped(job):
    do(job | {"stop_after": 5})
    return job


def saved(out):
    return sorted(path.name for path in (work(out) / "checkpoints").iterdir())


def assert_as_if_unbroken(job):
    out, whole = job["out"], job["out"].with_name("unbroken")
    if not whole.exists():
        do(job | {"out": whole})
    assert (out / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert logged(out) == logged(whole)
    assert logged(out, "held_out", "kl") == logged(whole, "held_out", "kl")
    assert not (work(out) / "checkpoints").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "count"), [(1, 20), (2, 10)])
def test_kills_change_nothing(processes, count, job, tmp_path):
    job |= {"tokens": 8000, "checkpoint_minutes": 0.001, "batch_tokens": 128 // processes}
    job |= {"accumulation": 1}
    if processes > 1:
        launch_jobs("fsdp2", [job | {"out": tmp_path / "unbroken"}], tmp_path)
    (tmp_path / "job.json").write_text(json.dumps(job | {"steps": 60}, default=str))
    done = python(ROOT / "tests/killer.py", tmp_path / "job.json", processes, count)
    kills = json.loads(done.stdout)
    assert [kill["exit"] for kill in kills] == [-signal.SIGKILL] * count
    assert sum(kill["in a save"] for kill in kills) >= count // 6
    assert len({kill["step"] for kill in kills}) >= 0.4 * count
    assert_as_if_unbroken(job)
    assert not weights(job["out"]).equal(weights(job["converted"]))


@pytest.mark.slow
def test_a_full_disk_loses_no_checkpoint(stopped, out):
    before, limits = contents(work(out) / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    try:
        with after_step(7, fill_the_disk), pytest.raises(SurgeryError, match="write a checkpoint"):
            do(stopped)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(work(out) / "checkpoints") == before
    do(stopped)
    assert_as_if_unbroken(stopped)


def test_too_little_disk_is_found_before_training(job, out, monkeypatch):
    usage = shutil.disk_usage(out.parent)._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SurgeryError, match="Free some space"):
        do(job)
    assert not work(out).exists()


@pytest.mark.slow
@pytest.mark.parametrize("request_", ["SIGTERM", "SIGUSR1", "file"])
def test_a_request_to_stop_saves_and_exits(request_, job, out, monkeypatch):
    def ask(_):
        if request_ == "file":
            (work(out) / "stop").touch()
        else:
            os.kill(os.getpid(), getattr(signal, request_))

    monkeypatch.setattr(cli, "reuse_freed_memory", lambda: None)
    options = flags(SETTINGS | {"data": job["data"]})
    command, handler = ["recover", str(job["converted"]), str(out), *options], signal.getsignal(15)
    with after_step(4, ask):
        assert cli.main(command) == 75
    assert saved(out)[-1] == "step-00000004"
    assert not out.exists()
    assert signal.getsignal(15) == handler
    assert cli.main(command) == 0
    assert logged(out, "start", "step") == [0, 4]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentiment", "no targets", "photos"])
def test_rows_resume_in_a_later_round(name, tmp_path, out):
    source, options = kinds.checkpoint(name, tmp_path)
    ffn_surgery.convert(source, tmp_path / "converted", **options, **kinds.QUICK | {"tokens": 800})
    job = {"converted": tmp_path / "converted", "out": out, **options, **SETTINGS}
    job |= {"tokens": 2000, "batch_tokens": 48, "accumulation": 1, "learning_rate": 5e-5}
    # A random decoder writes up to its limit.
    job |= {"max_length": 12} if name == "no targets" else {}
    do(job | {"stop_after": 32})
    assert json.loads(max(work(out).glob("*/*/state.json")).read_text())["cursor"]["round"] > 0
    do(job)
    assert_as_if_unbroken(job)


def test_only_the_latest_and_the_best_are_kept(job, out):
    do(job | {"stop_after": 6, "checkpoint_minutes": 0})
    assert saved(out) == ["step-00000000", "step-00000005", "step-00000006"]
    files = [path for path in work(out).rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".safetensors", ".json", ".jsonl"}


@pytest.mark.slow
def test_a_changed_run_is_refused_with_the_difference(stopped, converted, data, tmp_path, out):
    def refused(*shown, **changes):
        with pytest.raises(SurgeryError) as raised:
            do(stopped | changes)
        assert all(text in str(raised.value) for text in shown), raised.value
        assert contents(work(out)) == before

    before = contents(work(out))
    refused("seed: 0 -> 3", "tokens: 4000 -> 5000", seed=3, tokens=5000)
    refused("batches in a step: 1 -> 4", accumulation=4)
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    refused("data: '1,500 rows", "-> '1,499", data=write_jsonl(tmp_path / "less.jsonl", rows[1:]))
    typo = [{"text": rows[0]["text"].replace(".", "!")}, *rows[1:]]
    refused("not what this run began with", data=write_jsonl(tmp_path / "typo.jsonl", typo))
    ffn_surgery.export(converted, tmp_path / "rounded", dtype="bfloat16")
    refused("other weights", converted=tmp_path / "rounded")

    moved = write_jsonl(tmp_path / "moved.jsonl", rows[::-1])
    do(stopped | {"data": moved, "activation_checkpointing": True, "keep_checkpoints": 5})
    assert_as_if_unbroken(stopped)


def test_a_loss_that_is_not_finite_stops_the_run(job, out, tmp_path):
    def ruin(loop):
        loop.trainer.student.model.transformer.ln_f.weight.data.fill_(float("inf"))

    with after_step(5, ruin), pytest.raises(SurgeryError, match="step-00000004"):
        do(job | {"checkpoint_minutes": 0})
    assert not out.exists()
    ffn_surgery.export(work(out), tmp_path / "last good")
    assert weights(tmp_path / "last good").isfinite().all()


def test_export_takes_any_checkpoint(converted_copy, original, job, out, tmp_path):
    do(job | {"converted": converted_copy, "original": original, "stop_after": 15})
    first, *_, last = sorted((work(out) / "checkpoints").iterdir())
    reports = [ffn_surgery.export(each, tmp_path / each.name) for each in (first, last)]
    assert [report.stages[-2].training.steps for report in reports] == [int(first.name[5:]), 15]
    assert not weights(tmp_path / first.name).equal(weights(tmp_path / last.name))
    assert ffn_surgery.evaluate(tmp_path / last.name, data=job["data"], tokens=500).tokens == 500
    assert all(str(tmp_path).encode() not in b for b in contents(tmp_path / last.name).values())

    moved = converted_copy.rename(tmp_path / "moved")
    for base in (None, tmp_path / last.name):
        with pytest.raises(SurgeryError, match="--base"):
            ffn_surgery.export(last, tmp_path / "again", base=base)
    ffn_surgery.export(work(out), tmp_path / "again", base=moved)
    assert tiny.kl(tiny.load(tmp_path / "again"), tiny.load(tmp_path / last.name)) == 0


@pytest.mark.slow
def test_a_damaged_or_newer_checkpoint_is_named(stopped, out):
    latest = work(out) / "checkpoints/step-00000005"
    os.truncate(next(latest.glob("*.safetensors")), 9999)
    with pytest.raises(SurgeryError, match="step-00000005 is damaged"):
        do(stopped)
    stage = json.loads((latest / "state.json").read_text())["stage"]
    edit_json(latest / "state.json", stage=stage | {"versions": {"transformers": "5.0"}})
    with pytest.raises(SurgeryError, match=r"Install transformers 5\.0"):
        do(stopped)
    edit_json(latest / "state.json", format_version=99)
    with pytest.raises(SurgeryError, match="Upgrade"):
        do(stopped)
    shutil.rmtree(latest)
    do(stopped)
    assert_as_if_unbroken(stopped)
