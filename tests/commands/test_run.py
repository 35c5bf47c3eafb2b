"""`run`: the steps in turn, each of them once."""

import json
import shutil
import time

import pytest
import tiny
import torch
import yaml
from clusters import launch, weights, work
from helpers import contents, write_jsonl
from tiny import BRIEF

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main
from ffn_surgery.commands import convert, evaluate, export, recover
from ffn_surgery.config import RunOptions
from ffn_surgery.exporting.output import locked
from ffn_surgery.runtime.identity import contents as record
from ffn_surgery.runtime.identity import is_unchanged

STEPS = {"convert": convert, "recover": recover, "evaluate": evaluate, "export": export}


@pytest.fixture
def job(original, data, tmp_path, out):
    test = write_jsonl(tmp_path / "test.jsonl", [{"text": t} for t in tiny.sentences(20, 1)])
    paths = {"model": str(original), "out": str(out), "data": str(data)}

    def write(**changes):
        config = paths | BRIEF | {"evaluations": 1, "evaluate": {"data": str(test)}} | changes
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
        return tmp_path / "job.yaml"

    return write


@pytest.fixture
def taken(monkeypatch):
    names = []
    for name, module in STEPS.items():

        def noted(options, name=name, run=module.run):
            names.append(name)
            return run(options)

        monkeypatch.setattr(module, "run", noted)
    return names


@pytest.mark.slow
def test_it_gives_what_the_commands_give_and_then_does_nothing(
    job, taken, original, data, tmp_path, out
):
    config = job(export={"dtype": "bfloat16"})
    report = ffn_surgery.run(config)
    assert taken == [*STEPS]
    assert [stage.command for stage in report.stages] == ["convert", "recover", "export"]
    assert report.evaluation.metrics["kl"] > 0
    written = contents(out)
    assert not any(str(tmp_path.parent).encode() in content for content in written.values())
    for name in ("converted", "recovered"):
        shutil.rmtree(work(out) / "steps" / name)
    assert ffn_surgery.run(config) == report
    assert (taken, contents(out)) == ([*STEPS], written)

    ffn_surgery.convert(original, tmp_path / "a", data=data, **BRIEF)
    ffn_surgery.recover(tmp_path / "a", tmp_path / "b", data=data, evaluations=1, **BRIEF)
    assert torch.equal(weights(out), weights(tmp_path / "b").bfloat16().float())
    assert ffn_surgery.evaluate(out, data=data, tokens=100).metrics["kl"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_ctrl_c_leaves_no_out_and_the_rest_is_done_later(name, job, taken, out, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        if name == "evaluate":
            patch.setattr(evaluate, "on_sources", interrupt)
        else:
            # The files are written, but not yet checked.
            last = "ffn_surgery.exporting.save.verify_saved"
            patch.setattr(last, lambda *_: interrupt() if taken[-1] == name else "")
        assert main(["run", "--config", str(job())]) == 130
    assert not out.exists()
    loadable = {path.parent.name for path in work(out).rglob("config.json")}
    assert loadable == {*["converted", "recovered"][: [*STEPS].index(name)]}
    taken.clear()
    assert main(["run", "--config", str(job())]) == 0
    assert taken == [*STEPS][[*STEPS].index(name) :]


@pytest.mark.slow
def test_a_missed_limit_stops_the_export_and_a_new_limit_is_measured(job, taken, out, capsys):
    assert main(["run", "--config", str(job(max={"kl": 1e-9}))]) == 3
    assert "Missed: kl" in capsys.readouterr().out
    assert not out.exists()
    assert main(["run", "--config", str(job(max={"kl": 1}))]) == 0
    assert taken == ["convert", "recover", "evaluate", "evaluate", "export"]


@pytest.mark.slow
def test_a_finished_step_is_not_passed_off_as_another(job, taken, data, tmp_path, out):
    own = shutil.copyfile(data, tmp_path / "own.jsonl")
    ffn_surgery.run(job(), data=own)
    with pytest.raises(SurgeryError, match=r"`recover` was .*\n  seed: 0 -> 1\n.*recovered and"):
        ffn_surgery.run(job(recover={"seed": 1}), data=own)
    shutil.rmtree(out)
    shutil.rmtree(work(out) / "steps/recovered")
    ffn_surgery.run(job(recover={"seed": 1}), data=own)
    assert taken == [*STEPS, *[*STEPS][1:]]
    with pytest.raises(SurgeryError, match="sample: "):
        ffn_surgery.run(job(recover={"seed": 1}, sample="new"), data=own)
    text = data.read_text()
    for edited, cause in ((text[1:], "bytes of data"), (text[::-1], "own.jsonl has been edited")):
        own.write_text(edited)
        with pytest.raises(SurgeryError, match=cause):
            ffn_surgery.run(job(recover={"seed": 1}), data=own)
    own.write_text(text)
    ffn_surgery.run(job(recover={"seed": 1}), data=own)
    assert taken == [*STEPS, *[*STEPS][1:]]


def test_renaming_the_folders_of_classes_is_an_edit(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.jpg").write_text("a picture")
    then = record(tmp_path)
    assert is_unchanged(tmp_path, then)
    # A file's clock ticks only every few milliseconds.
    time.sleep(0.05)
    (tmp_path / "cat").rename(tmp_path / "dog")
    assert not is_unchanged(tmp_path, then)


@pytest.mark.slow
def test_steps_stamped_in_format_1_still_stand(job, taken, out):
    ffn_surgery.run(job(sample="a text"))
    for stamp in (work(out) / "steps").glob("*.options.json"):
        options = json.loads(stamp.read_text())["options"]
        options = {name: options[name] for name in options.keys() - {"sample", "base_model"}}
        stamp.write_text(json.dumps({"format_version": 1, "options": options}))
    ffn_surgery.run(job(sample="a text"))
    assert taken == [*STEPS]


@pytest.mark.slow
def test_figures_on_the_training_data_stay_out_of_the_report(job, data, capsys):
    disguised = {"data": f"{data.parent}/./{data.name}", "split": "test"}
    assert ffn_surgery.run(job(evaluate=disguised)).evaluation is None
    assert "no data or split of its own" in capsys.readouterr().err


def test_the_runs_own_options_reach_each_step_but_spare_a_test_set(job):
    steps = RunOptions.resolve(job(evaluate={}, run={"revision": "v2"}), data="other").steps
    assert [steps[name].data for name in ("convert", "recover", "evaluate")] == ["other"] * 3
    assert steps["convert"].revision == "v2"
    assert RunOptions.resolve(job(), data="other").steps["evaluate"].data.endswith("test.jsonl")


@pytest.mark.slow
def test_the_export_is_redone_without_the_conversion(job, taken, out):
    ffn_surgery.run(job())
    shutil.rmtree(work(out) / "steps/converted")
    shutil.rmtree(out)
    ffn_surgery.run(job(dtype="float16"))
    assert taken == [*STEPS, "export"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"evaluate": {"data": "nowhere.csv"}}, "no data at nowhere.csv"),
        ({"recover": {"tokens": "many"}}, "`tokens` is 'many'"),
        ({"max": {"kll": 1}}, "no metric `kll`"),
        ({"export": {"public": True}}, "--push-to-hub"),
        ({"control": True}, "cannot make a control"),
        ({"model": None}, "`model`"),
    ],
)
def test_a_slip_in_a_later_step_is_found_before_the_first(changes, cause, job, taken, out):
    with pytest.raises(SurgeryError, match=cause):
        ffn_surgery.run(job(**changes))
    assert not taken
    assert not work(out).exists()


def test_a_second_run_on_one_out_is_refused(job, taken, out):
    with locked(work(out) / "steps", out), pytest.raises(SurgeryError, match="Another run"):
        ffn_surgery.run(job())
    assert not taken


@pytest.mark.slow
def test_it_runs_under_the_launcher(job, out):
    printed = launch("fsdp2", "-m", "ffn_surgery", "run", "--config", job(), "--json")
    stages = json.loads(printed[printed.index("{") :])["stages"]
    assert [stage["processes"] for stage in stages] == [2, 2, 1]
    assert stages[1]["training"]["layout"] == "FSDP2"
    assert len(stages[1]["samples"]) == 3
    assert (out / "report.html").is_file()
