"""OUT.work may hold anyone's files. Only ours are ever deleted or overwritten."""

import json
import shutil
from contextlib import nullcontext

import pytest
import tiny
import yaml
from clusters import after_step, do, logged, work
from helpers import contents

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.exporting.output import locked

SETTINGS = tiny.BRIEF | {"batch_tokens": 128, "evaluations": 1}
BESIDE = [
    "notes.txt",
    "stop",
    "checkpoints/notes.txt",
    "checkpoints/config.json",
    "checkpoints/state.json",
    "checkpoints/checkpoint-500/state.json",
    "checkpoints/step-500/state.json",
    "finished_steps/model.safetensors",
    "unfinished_export/model.safetensors",
    "steps/evaluation.unfinished",
    "steps/recovered.work/checkpoints/best/part-00000.safetensors",
]
IN_THE_WAY = {
    "convert": ["original.json", "finished_steps"],
    "export": ["original.json"],
    "recover": [
        "metrics.jsonl",
        "checkpoints",
        "checkpoints/step-00000500/state.json",
        "checkpoints/step-00000001/model.safetensors",
        "checkpoints/unfinished/state.json",
        "checkpoints/discarded/notes.txt",
    ],
    "run": [
        "steps",
        "steps/evaluation.json",
        "steps/export.options.json",
        "steps/converted/config.json",
        "steps/recovered.work/metrics.jsonl",
    ],
}


@pytest.fixture
def command(original, converted, data, tmp_path, out):
    job = {"model": str(original), "out": str(out), "data": str(data), **SETTINGS}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    return {
        "convert": lambda: ffn_surgery.convert(original, out, data=data, **tiny.BRIEF),
        "recover": lambda: ffn_surgery.recover(converted, out, data=data, **SETTINGS),
        "export": lambda: ffn_surgery.export(converted, out),
        "run": lambda: ffn_surgery.run(tmp_path / "job.yaml"),
    }


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"format_version": 1, "loss": 0.4}\n')
    return contents(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_THE_WAY)
def test_anothers_files_beside_ours_are_kept(name, command, out):
    theirs = put(work(out), BESIDE)
    command[name]()
    assert (out / "config.json").is_file()
    assert theirs.items() <= contents(work(out)).items()


@pytest.mark.parametrize(
    ("name", "path"), [(name, path) for name, paths in IN_THE_WAY.items() for path in paths]
)
def test_a_name_that_is_needed_is_refused_and_kept(name, path, command, out):
    theirs = put(work(out), [path])
    with pytest.raises(SurgeryError, match=r"out\.work/.* is in the way"):
        command[name]()
    assert contents(work(out)) == theirs


def test_a_link_is_not_written_through(command, tmp_path, out):
    work(out).mkdir()
    (tmp_path / "theirs.jsonl").touch()
    (work(out) / "metrics.jsonl").symlink_to(tmp_path / "theirs.jsonl")
    with pytest.raises(SurgeryError, match="in the way"):
        command["recover"]()


def test_what_a_user_keeps_among_the_checkpoints_outlasts_the_run(converted, data, out):
    job = {"converted": converted, "out": out, "data": data, "checkpoint_minutes": 0, **SETTINGS}
    do(job | {"stop_after": 2})
    folder = work(out) / "checkpoints"
    shutil.copytree(folder / "step-00000001", folder / "keep")
    (folder / "step-00000002/notes.txt").write_text("The best so far")
    kept = {
        p: data for p, data in contents(folder).items() if p.parts[0] in ("keep", "step-00000002")
    }
    # What a kill leaves.
    shutil.copytree(folder / "step-00000001", folder / "discarded")
    (folder / "unfinished").mkdir()
    (folder / "unfinished/.tmpAb12Cd").write_text("half")
    with (work(out) / "metrics.jsonl").open("a") as file:
        file.write('{"format_ver')
    do(job)
    assert contents(folder) == kept
    assert logged(out, "start", "step") == [0, 2]


def test_a_stop_file_with_something_in_it_serves_once_and_stays(command, out):
    with after_step(2, lambda _: put(work(out), ["stop"])), pytest.raises(ffn_surgery.Stopped):
        command["recover"]()
    command["recover"]()
    assert json.loads((work(out) / "stop").read_text())["loss"] == 0.4


def test_an_empty_work_folder_of_the_users_stays(original, out):
    work(out).mkdir()
    with pytest.raises(SurgeryError, match="no data"):
        ffn_surgery.convert(original, out, data="./nowhere")
    assert work(out).is_dir()


@pytest.mark.parametrize(
    ("job", "restarts", "is_free"), [("7", "1", True), ("7", "0", False), ("8", "1", False)]
)
def test_only_a_jobs_requeued_self_takes_over_its_lock(job, restarts, is_free, out, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with locked(work(out), out):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        refusal = nullcontext() if is_free else pytest.raises(SurgeryError, match="Another run")
        with refusal, locked(work(out), out):
            assert is_free
    assert not work(out).exists()
