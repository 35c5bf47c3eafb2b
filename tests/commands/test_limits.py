"""`convert` and `recover` with --max and --min."""

import json

import kinds
import pytest
import tiny
import yaml
from clusters import logged
from helpers import flags

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main
from ffn_surgery.config import RunOptions
from ffn_surgery.report.schema import Report
from ffn_surgery.surgery import budget

pytestmark = pytest.mark.slow
TRAINING = {"max_length": 32, "held_out_tokens": 256, "batch_tokens": 256}


def report_of(folder):
    return Report.model_validate_json((folder / "report.json").read_bytes())


def test_a_tighter_limit_takes_more_parameters(original, converted, data, tmp_path):
    usual, sizes = report_of(converted), []
    for share in (3, 0.3):
        limit, out = share * usual.last_fit.after["kl"], tmp_path / str(share)
        report = ffn_surgery.convert(original, out, data=data, max={"kl": limit}, **tiny.QUICK)
        assert not report.missed
        assert limit / 3 < report.last_fit.after["kl"] <= limit
        assert tiny.load(out).num_parameters() == report.plan.parameters_after
        assert all(block.effect for block in report.last_fit.blocks)
        sizes.append(report.plan.parameters_after)
    whole = ffn_surgery.inspect(original, width=1).parameters_after
    assert sizes[0] < usual.plan.parameters_after < sizes[1] < whole
    assert "rank by cost" in (out / "README.md").read_text()


def test_a_stopped_search_goes_on_as_an_unbroken_one(original, data, tmp_path, out, monkeypatch):
    options = tiny.QUICK | {"data": data, "max": {"perplexity_ratio": 1.05, "worst_kl": 0.004}}
    whole = ffn_surgery.convert(original, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(budget.Budget, "accept", lambda *_: 1 / 0)
        ffn_surgery.convert(original, out, **options)
    again = ffn_surgery.convert(original, out, **options)
    assert again.last_fit.weights_sha256 == whole.last_fit.weights_sha256
    assert again.last_fit.after["worst_kl"] <= 0.004


def test_a_limit_on_accuracy_reads_the_held_out_labels(tmp_path, out):
    source, options = kinds.checkpoint("sentiment", tmp_path)
    report = ffn_surgery.convert(source, out, min={"accuracy_change": 0}, **options, **kinds.QUICK)
    assert report.last_fit.after["accuracy"] >= report.last_fit.after["original_accuracy"] > 0


def test_a_limit_that_whole_layers_miss_is_exit_3_and_the_model_is_kept(
    original, data, out, capsys
):
    words = ["convert", str(original), str(out), f"--data={data}", "--max=kl=1e-12"]
    assert main([*words, *tiny.QUICK_FLAGS]) == 3
    assert "Missed: kl is" in capsys.readouterr().out
    assert all(site.width == site.hidden for site in report_of(out).plan.sites)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max": {"kk": 1}}, "no metric `kk`"),
        ({"min": {"cosine": 0.9}}, "do not give `cosine`"),
        ({"min": {"kl": 0.1}}, "The original itself misses"),
        ({"max": {"kl": 0.1}, "width": 0.5}, "A limit chooses the widths"),
        ({"max": {"kl": 0.1}, "format": "native"}, "A limit gives each block a width"),
    ],
)
def test_a_limit_that_cannot_be_searched_for_is_refused(options, cause, original, data, out):
    with pytest.raises(SurgeryError, match=cause):
        ffn_surgery.convert(original, out, data=data, **tiny.QUICK, **options)
    assert not out.exists()


def test_recovery_stops_once_the_limit_is_met(converted, data, tmp_path, out):
    options = TRAINING | {"data": data, "tokens": 30_000}
    whole = ffn_surgery.recover(converted, tmp_path / "whole", **options).last_fit
    limit = (whole.before["kl"] + whole.after["kl"]) / 2
    report = ffn_surgery.recover(converted, out, max={"kl": limit}, **options)
    *earlier, last = logged(out, "held_out", "kl")
    assert min(earlier) > limit >= last == report.last_fit.after["kl"]
    assert 0 < report.last_fit.tokens < whole.tokens
    assert not report.missed


@pytest.mark.parametrize(("limit", "status", "tokens"), [(1e-9, 3, 2000), (1, 0, 0)])
def test_recovery_says_whether_it_met_the_limit(
    limit, status, tokens, converted, data, out, capsys
):
    options = flags(TRAINING | {"data": data, "tokens": 2000, "max": f"kl={limit}"})
    assert main(["recover", str(converted), str(out), "--json", *options]) == status
    stage = json.loads(capsys.readouterr().out)["stages"][-1]
    assert (stage["tokens"], bool(stage["missed"])) == (tokens, bool(status))
    assert ("Missed: kl" in (out / "README.md").read_text()) == bool(status)


def test_a_job_stops_at_the_step_that_misses_its_limit(original, data, tmp_path, out):
    job = {"model": str(original), "out": str(out), "data": str(data), **tiny.BRIEF}
    job |= {"max": {"kl": 9}, "recover": {"max": {"kl": 1e-9}, "evaluations": 1}}
    (config := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    limits = [getattr(step, "max", None) for step in RunOptions.resolve(config).steps.values()]
    assert limits == [{}, {"kl": 1e-9}, {"kl": 9}, None]
    assert [main(["run", f"--config={config}"]) for _ in range(2)] == [3, 3]
    assert not out.exists()
