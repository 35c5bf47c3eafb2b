"""Every command on the simulated device. test_simulated_device.py runs these in a process apart."""

import gc
import traceback
import weakref
from collections import Counter

import kinds
import pytest
import tiny
import torch
from clusters import weights
from simulated import device

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.runtime.offload import Offload
from ffn_surgery.training import loop

BRIEF = {"device": "sim", "tokens": 600, "held_out_tokens": 64}


@pytest.fixture(autouse=True)
def fresh_device():
    gc.collect()
    device.capacity, device.peak = float("inf"), device.used
    device.counts.clear()


@pytest.fixture
def waits(monkeypatch):
    """For each step of training, the files that waited for the device."""
    steps, take = [], loop.Loop._take

    def note():
        files = (frame.filename for frame in reversed(traceback.extract_stack()))
        steps[-1][next(f for f in files if "/ffn_surgery/" in f or "/transformers/" in f)] += 1

    def watched(*arguments):
        steps.append(Counter())
        with monkeypatch.context() as patch:
            patch.setattr(device, "on_wait", note)
            take(*arguments)

    monkeypatch.setattr(loop.Loop, "_take", watched)
    return steps


@pytest.fixture
def deep(tmp_path):
    return tiny.save(tiny.model("gpt_neox", num_hidden_layers=6), tmp_path / "deep")


def test_the_device_refuses_what_cuda_would():
    there = torch.ones(3, device="sim")
    assert (there * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
    for mixed in (lambda: there + torch.ones(3), lambda: torch.cat([there, torch.ones(3)])):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    device.capacity = device.used + 100
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(26, device="sim")


# It has the task and the inputs of "sentiment".
ALIKE = {"decoder classifier"}


@pytest.mark.parametrize("name", ["language", *(name for name in kinds.KINDS if name not in ALIKE)])
def test_every_task_runs_and_a_step_waits_once(name, original, tmp_path, out, waits):
    is_language = name == "language"
    source, data = (
        (original, {"max_length": 32}) if is_language else kinds.checkpoint(name, tmp_path)
    )
    # Each operation is slow here, so decoders write little.
    data |= {"max_length": 12} if "text_column" in data else {}
    ffn_surgery.convert(source, tmp_path / "converted", epochs=0.1, **BRIEF | data)
    ffn_surgery.recover(
        tmp_path / "converted", out, batch_tokens=256, evaluations=1, **BRIEF | data
    )
    there, here = (ffn_surgery.evaluate(out, tokens=100, device=d, **data) for d in ("sim", "cpu"))
    distance = next(iter(here.metrics))
    assert there.metrics[distance] == pytest.approx(here.metrics[distance], rel=0.01, abs=1e-6)
    # transformers' own code looks at each attention mask.
    assert {sum(n for file, n in step.items() if "/ffn_surgery/" in file) for step in waits} == {1}


def test_a_job_runs_with_every_option_that_touches_the_device(original, data, tmp_path, out):
    job = tmp_path / "job.yaml"
    job.write_text(
        "{max_length: 32, held_out_tokens: 64, tokens: 600, convert: {max: {kl: 0.01}}, recover:"
        " {label_weight: 0.5, hidden_weight: 1, activation_checkpointing: true, evaluations: 1}}"
    )
    report = ffn_surgery.run(job, model=original, out=out, data=data, device="sim")
    assert [stage.command for stage in report.stages] == ["convert", "recover", "export"]
    assert device.counts["transfers"]


def test_capture_costs_the_same_as_on_a_cpu(deep, data, tmp_path, monkeypatch):
    calls, attend = Counter(), torch.nn.functional.scaled_dot_product_attention

    def counted(*arguments, **named):
        calls[place] += 1
        return attend(*arguments, **named)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
    for place in ("cpu", "sim"):
        options = {"tokens": 4000, "batch_tokens": 128, "breadth": 0, "device": place}
        ffn_surgery.convert(deep, tmp_path / place, data=data, epochs=0.1, **BRIEF | options)
    # But for one batch that is tried first.
    assert calls["cpu"] <= calls["sim"] <= calls["cpu"] + 2 * 6


def test_a_small_device_converts_in_smaller_batches(deep, tmp_path, capsys):
    options = BRIEF | {"tokens": 4096, "batch_tokens": 4096, "max_length": 64, "epochs": 1}
    roomy = ffn_surgery.convert(deep, tmp_path / "roomy", **options).last_fit
    assert "are cut" not in capsys.readouterr().err
    device.capacity = device.peak / 3.5
    cramped = ffn_surgery.convert(deep, tmp_path / "cramped", **options).last_fit
    assert "Batches are cut to" in capsys.readouterr().err
    assert cramped.after["kl"] == pytest.approx(roomy.after["kl"], rel=0.2)
    assert cramped.after["original_perplexity"] == pytest.approx(roomy.after["original_perplexity"])


def test_a_small_device_recovers_in_parts_to_the_same_weights(converted, data, tmp_path, capsys):
    options = BRIEF | {"data": data, "tokens": 8192, "batch_tokens": 2048, "max_length": 32}
    ffn_surgery.recover(converted, tmp_path / "roomy", **options)
    device.capacity = device.peak / 3
    ffn_surgery.recover(converted, tmp_path / "cramped", **options)
    assert "Batches are run in parts" in capsys.readouterr().err
    start, one, other = map(weights, (converted, tmp_path / "roomy", tmp_path / "cramped"))
    assert (one - other).norm() < 0.05 * (one - start).norm()

    device.capacity = device.used + 500_000
    with pytest.raises(SurgeryError, match="ran out of memory"):
        ffn_surgery.recover(converted, tmp_path / "hopeless", **options)


def test_inspect_predicts_the_device_memory_and_the_disk(data, tmp_path, out, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3}
    source = tiny.save(tiny.model("gpt_neox", **sizes), tmp_path / "source")
    options = BRIEF | {"data": data, "tokens": 20_000, "max_length": 64, "epochs": 0.1}
    cost = ffn_surgery.inspect(source, **options).estimate
    written, peak, write, mapped = Counter(), [0], Offload.write, Offload.mapped
    files = weakref.WeakKeyDictionary()

    def counted(self, file, tensor):
        written[file] += tensor.nbytes
        write(self, file, tensor)
        in_use = {*files.values(), *(each for each in written if not each.closed)}
        peak[0] = max(peak[0], sum(written[each] for each in in_use))

    def noted(self, file):
        files[pages := mapped(self, file)] = file
        return pages

    monkeypatch.setattr(Offload, "write", counted)
    monkeypatch.setattr(Offload, "mapped", noted)
    before = device.peak = device.used
    ffn_surgery.convert(source, out, **options)
    assert cost.device_memory == pytest.approx(device.peak - before, rel=0.35)
    assert cost.disk == pytest.approx(peak[0], rel=0.35)
