"""The plain words at the end of a command, and the command that they advise."""

import io
import math
import shlex
import shutil
import sys

import pytest
import tiny
from helpers import edit_json, flags

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main
from ffn_surgery.config import ConvertOptions, RecoverOptions
from ffn_surgery.report.advice import closing_lines
from ffn_surgery.report.schema import Difference, Report
from ffn_surgery.report.terminal import show
from ffn_surgery.report.verdict import WARNING, Grade, judged


@pytest.mark.parametrize(
    ("metrics", "name", "grade"),
    [
        ({"cosine_distance": 0.31, "cosine": 0.69}, "cosine", Grade.DAMAGED),
        ({"cosine_distance": 0.001, "cosine": 0.999}, "cosine", Grade.ALMOST_NOTHING),
        ({"kl": 0.001, "agreement": 0.999, "entity_agreement": 0.983}, "entity_agreement", 1),
        ({"kl": 0.05, "agreement": 0.99, "word_difference": 0.06}, "word_difference", 2),
        ({"kl": 0.1, "agreement": 0.7, "perplexity_ratio": 1.1}, "perplexity_ratio", 1),
        ({"kl": 0.9, "perplexity_ratio": 1.0}, "kl", Grade.DAMAGED),
        ({"kl": math.nan}, "kl", Grade.DAMAGED),
        ({"kl": 2, "label_loss": 1, "original_label_loss": 3}, "label_loss", 0),
        ({"squared_error": 5, "rank_agreement": 0.999}, "rank_agreement", 0),
        ({"kl": 0.005, "kl on source 1": 0.001, "kl on source 2": 0.8}, "kl", Grade.DAMAGED),
        ({"kl": 0.005, "kl on German": 0.8, "worst_kl": 0.8}, "kl", Grade.ALMOST_NOTHING),
    ],
)
def test_the_figure_nearest_the_job_or_a_worse_one_decides(metrics, name, grade):
    verdict = judged(metrics)
    assert (verdict.figure.name, verdict.figure.grade) == (name, grade)
    assert (WARNING in next(verdict.lines())) == (grade == Grade.DAMAGED)


def with_figures(converted, task="classification", **stage):
    report = Report.model_validate_json((converted / "report.json").read_bytes())
    changed = report.stages[0].model_copy(update={"allocation_gain": 0} | stage)
    plan = report.plan.model_copy(update={"task": task})
    return report.model_copy(update={"stages": (changed,), "plan": plan})


RECOVERED = {"command": "recover", "before": {"kl": 0.3}, "tokens": 1_000_000}


@pytest.mark.parametrize(
    ("stage", "advised"),
    [
        ({"after": {"kl": 0.001}}, "evaluate 'my model' --data TEST"),
        ({"after": {"kl": 0.3}}, "recover 'my model' 'my model-recovered' --data 'a b.txt'"),
        ({"after": {"kl": 0.3}, "allocation_gain": 0.4}, "--allocate"),
        ({"after": {"kl": 0.9}}, "--max kl=0.7"),
        ({"after": {"kl": 0.9}, "task": "causal language modelling"}, "--tokens 2000000"),
        ({"after": {"kl": 0.2}, **RECOVERED}, "--tokens 4000000"),
        ({"after": {"kl": 0.29}, **RECOVERED}, "--max kl=0.14"),
        ({"after": {"kl": 0.1, "kl on C": 0.5, "worst_kl": 0.5}}, "--breadth 0.4"),
    ],
)
def test_the_advice_suits_the_loss(stage, advised, converted):
    options = ConvertOptions.resolve(model="m", out="my model", data="a b.txt")
    assert advised in "\n".join(closing_lines(with_figures(converted, **stage), options))


def test_a_source_that_lags_is_given_more_weight(converted):
    after = {"kl": 0.1, "kl on source 1": 0.05, "kl on source 2": 0.5, "worst_kl": 0.5}
    options = RecoverOptions.resolve(converted="m", out="o", data=["a", "b,weight=0.1"])
    lines = closing_lines(with_figures(converted, after=after), options)
    assert "--data a,weight=1 --data b,weight=0.2" in "\n".join(lines)


@pytest.mark.slow
def test_each_commands_last_line_can_be_pasted(original, data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data, "it's mine.jsonl")
    words = ["inspect", str(original), "--data=it's mine.jsonl", "--width=0.1", *tiny.QUICK_FLAGS]
    commands = []
    for _ in range(4):
        assert main(words) == 0
        line = capsys.readouterr().out.splitlines()[-1]
        assert line.startswith("python -m ffn_surgery ")
        commands.append((words := shlex.split(line)[3:])[0])
        words += flags({"tokens": 1000, "held_out_tokens": 128})
    assert commands[:2] == ["convert", "recover"]


def test_a_badly_damaged_model_is_marked_and_not_uploaded(converted_copy, hub, out, capsys):
    stage = with_figures(converted_copy, after={"kl": 1.5}).stages[0]
    edit_json(converted_copy / "report.json", stages=[stage.model_dump(mode="json")])
    with pytest.raises(SurgeryError, match=r"badly damaged \(KL from the original: 1.5000\)"):
        ffn_surgery.export(converted_copy, out, push_to_hub="me/model")
    assert not hub.repositories
    assert not out.exists()
    ffn_surgery.export(converted_copy, out, push_to_hub="me/model", allow_damaged=True)
    assert WARNING in capsys.readouterr().err
    card = hub.repositories["me/model"]["files"]["README.md"].decode()
    assert card.index(WARNING) < card.index("This is ")
    assert "badly damaged" in (out / "report.html").read_text()


def test_what_a_model_wrote_cannot_steer_the_terminal(converted, capsys):
    wrote = Difference(probe="C", distance=1, input="a\nb", original="\x1b[2J", converted="[red]")
    show(with_figures(converted, differences=(wrote,)))
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert all(text in printed for text in ("a↵b", "[2J", "[red]"))


@pytest.mark.parametrize("flag", ["--json", "--seed=0"])
def test_probes_in_any_script_reach_an_ascii_output(flag, converted, data, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["evaluate", str(converted), f"--data={data}", "--tokens=2000", flag]) == 0
    sys.stdout.flush()
    assert b"Russian" in printed.getvalue()
