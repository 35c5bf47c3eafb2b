"""What earlier releases wrote still opens."""

import json
import shutil

import pytest
import tiny
from clusters import logged, work
from helpers import ROOT
from safetensors.torch import load_file

import ffn_surgery

FIXTURES = ROOT / "tests/fixtures"


def holds(new, old):
    """Later formats may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.slow
@pytest.mark.parametrize(("version", "report_version"), [(1, 1), (2, 2), (3, 3), (4, 3)])
def test_an_earlier_format_opens_whole(version, report_version, data, tmp_path, out):
    model, original = FIXTURES / f"format_{version}/recovered", FIXTURES / "format_1/original"
    stored = json.loads((model / "report.json").read_text())
    assert stored["format_version"] == report_version
    assert json.loads((model / "config.json").read_text())["swiglu"]["format_version"] == version
    assert (
        ffn_surgery.evaluate(model, original=original, data=data, tokens=500).metrics["kl"] < 0.01
    )

    ffn_surgery.export(model, out)
    assert tiny.kl(tiny.load(model), tiny.load(out)) == 0
    report = ffn_surgery.recover(out, tmp_path / "again", original=original, data=data, tokens=1000)
    rewritten = json.loads((tmp_path / "again/report.json").read_text())
    for old, new in zip(stored["stages"], rewritten["stages"], strict=False):
        assert holds(new, old)
    assert report.stages[1].curve[0].kl == stored["stages"][1]["curve"][0]["kl"]
    assert report.stages[-1].before["kl"] == pytest.approx(
        stored["stages"][-1]["after"]["kl"], rel=0.5
    )


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_checkpoint_exports_and_resumes(version, data, tmp_path, out):
    stored = FIXTURES / f"checkpoint_{version}"
    base, original = FIXTURES / "format_3/recovered", FIXTURES / "format_1/original"
    latest = max(stored.glob("step-*"))
    state = json.loads((latest / "state.json").read_text())
    assert state["format_version"] == version

    ffn_surgery.export(latest, tmp_path / "early", base=base)
    exported, saved = (
        load_file(tmp_path / "early/model.safetensors"),
        load_file(*latest.glob("part*")),
    )
    trained = {name[8:]: tensor for name, tensor in saved.items() if name.startswith("weights/")}
    assert trained
    assert all(exported[name].equal(t.to(exported[name])) for name, t in trained.items())

    shutil.copytree(stored, work(out) / "checkpoints")
    options = {name: value for name, value in state["recipe"].items() if name != "precision"}
    stage = ffn_surgery.recover(base, out, original=original, data=data, **options).stages[-1]
    assert logged(out, "start", "step") == [state["step"]]
    assert stage.training.optimizer == ["Adam", "SOAP"][version - 1]
    assert stage.after["kl"] < stage.before["kl"]
    assert stage.tokens == options["tokens"]
    assert holds(stage.model_dump(mode="json")["curve"][:-1], state["stage"]["curve"])
