import json
from dataclasses import asdict

import benchmark
import gpu_benchmark
import kinds
import latency
import memory
import plot_recovery
import pytest
import recovery_benchmark
import scaling
import tiny
import yaml
from ablations import ABLATIONS
from helpers import ROOT, python
from peers import PEERS
from plot import plot

import ffn_surgery
from ffn_surgery.fit import block
from ffn_surgery.recipe import RECIPE
from ffn_surgery.surgery import distil

pytestmark = pytest.mark.slow


def test_peers_and_ablations_are_measured(original, data, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "reuse_freed_memory", lambda: None)
    given, test = (
        tiny.QUICK | {"model": original, "data": data},
        {"data": str(data), "tokens": 2000},
    )
    runs = "ffn_surgery", "width=1", *PEERS, "no refinement", "no token weights"
    results = [benchmark.measure(run, given | {"out": tmp_path / run}, test) for run in runs]
    losses = {each["run"]: each["loss"] for each in results}
    assert len({*losses.values()}) == len(runs)
    assert losses["width=1"] < losses["ffn_surgery"] < min(losses[peer] for peer in PEERS)

    (tmp_path / "results.json").write_text(json.dumps(results))
    for against, label in ("seconds", "prune and refit"), ("width", "share of the original"):
        plot(tmp_path / "results.json", against, tmp_path / "plot.svg")
        assert label in (tmp_path / "plot.svg").read_text()


def test_without_test_data_the_figure_is_on_held_out_rows(tmp_path, out, monkeypatch):
    monkeypatch.setattr(benchmark, "reuse_freed_memory", lambda: None)
    source, options = kinds.checkpoint("sentiment", tmp_path)
    given = kinds.QUICK | options | {"model": source, "out": out}
    result = benchmark.measure("ffn_surgery", given, {"data": None, "tokens": 2000})
    stage = json.loads((out / "report.json").read_text())["stages"][0]
    assert result["loss"] == stage["after"]["kl"]


@pytest.mark.parametrize("name", ABLATIONS)
def test_an_ablation_changes_the_method_for_a_while(name):
    def method():
        return asdict(RECIPE), {**vars(block)}, distil.fit_block

    before = method()
    with ABLATIONS[name]():
        assert method() != before
    assert method() == before


@pytest.mark.parametrize("kind", ["pictures", "long rows"])
def test_ten_times_the_data_takes_hardly_more_memory(kind):
    less, more = memory.measure(kind, ["evaluate"])["evaluate"]
    assert more < 1.15 * less


def test_the_script_prints_a_table(original, data, tmp_path, out):
    (tmp_path / "quick.yaml").write_text(yaml.safe_dump(tiny.QUICK))
    flags = "--data", data, "--config", tmp_path / "quick.yaml"
    done = python(ROOT / "scripts/benchmark.py", original, out, *flags, "forward")
    assert "| forward |" in done.stdout
    assert json.loads((out / "results.json").read_text())[0]["seconds"] > 0


def test_the_scaling_and_latency_scripts_run(tmp_path):
    given = scaling.build(scaling.Case(32, 2, {"tokens": 2000, "held_out_tokens": 64}), tmp_path)
    assert ffn_surgery.convert(**given).stages[0].tokens == 2000
    ratios = latency.ratios(str(given["model"]), str(given["out"]), written=2)
    assert ratios.keys() == {"prefill", "decoding"}
    assert min(ratios.values()) > 0


def test_recovery_is_measured_beside_trl(converted, data, tmp_path, monkeypatch):
    monkeypatch.setattr(recovery_benchmark, "reuse_freed_memory", lambda: None)
    given = {"converted": converted, "data": data, "tokens": 12_000, "max_length": 32}
    given |= {"batch_tokens": 256, "learning_rate": 2e-4, "device": "cpu"}
    start, ours, theirs = (
        recovery_benchmark.measure(
            run, given | {"out": tmp_path / run}, {"data": str(data), "tokens": 4000}
        )["loss"]
        for run in ("start", "evaluations=1", "trl")
    )
    assert max(ours, theirs) < start
    assert ours == pytest.approx(theirs, rel=0.1)


def test_the_gpu_benchmark_stops_and_resumes_on_any_device(tmp_path):
    case = scaling.Case(32, 2, {"tokens": 12_000}, dtype="bfloat16")
    small = ["--batch-tokens", "128", "--max-length", "32", "--held-out-tokens", "256"]
    result = gpu_benchmark.measure(case, tmp_path, small, {"tokens": 2000, "held_out_tokens": 64})
    assert 0 < result["resumed at tokens"] < result["tokens"] == 12_000
    assert result["TFLOPS for each device"] > 0


@pytest.mark.slow
def test_each_recovery_is_one_point_of_its_models_line(converted, data, tmp_path):
    folders = [tmp_path / str(tokens) for tokens in (4000, 1000)]
    stages = [
        ffn_surgery.recover(converted, each, data=data, tokens=each.name, max_length=32).last_fit
        for each in folders
    ]
    wanted = [(each.tokens, each.after["kl"] / each.before["kl"]) for each in stages[::-1]]
    assert plot_recovery.points(*folders) == {"GPT2LMHeadModel": wanted}
    plot_recovery.plot(tmp_path / "plot.svg", *folders)
    assert "GPT2LMHeadModel" in (tmp_path / "plot.svg").read_text()
