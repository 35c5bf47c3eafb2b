"""What earlier releases wrote still opens."""

import json

import pytest
import tiny
from helpers import ROOT

import ffn_surgery

FORMAT_1 = ROOT / "tests/fixtures/format_1"


def test_format_1_opens_whole(data, tmp_path, out):
    model, original = FORMAT_1 / "recovered", FORMAT_1 / "original"
    stored = json.loads((model / "report.json").read_text())
    assert stored["format_version"] == 1
    assert (
        ffn_surgery.evaluate(model, original=original, data=data, tokens=500).metrics["kl"] < 0.01
    )

    ffn_surgery.export(model, out)
    assert tiny.kl(tiny.load(model), tiny.load(out)) == 0
    report = ffn_surgery.recover(out, tmp_path / "again", original=original, data=data, tokens=1000)
    rewritten = json.loads((tmp_path / "again/report.json").read_text())
    for old, new in zip(stored["stages"], rewritten["stages"], strict=False):
        assert old.items() <= new.items()
    assert report.stages[1].curve[0].kl == stored["stages"][1]["curve"][0]["kl"]
    assert report.stages[-1].before["kl"] == pytest.approx(
        stored["stages"][-1]["after"]["kl"], rel=0.5
    )
