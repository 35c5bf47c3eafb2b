import json
import os
import socket

import kinds
import pytest
import tiny
import torch
from helpers import ROOT, contents, python

import ffn_surgery

# 43 batches, the last one padded: in the last step, one of two processes has nothing to do.
SETTINGS = {"tokens": 10_900, "held_out_tokens": 1000, "batch_tokens": 256, "max_length": 32}
SETTINGS |= {"learning_rate": 3e-4, "evaluations": 2, "device": "cpu"}


def launch_two_processes(*arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = "--multi_gpu --num_processes 2 --num_machines 1 --main_process_ip 127.0.0.1"
    return python(
        *("-m", "accelerate.commands.launch", *launcher.split(), "--main_process_port", port),
        *(ROOT / "scripts/recover.py", *arguments),
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "ACCELERATE_USE_CPU": "true"},
        **options,
    )


@pytest.mark.parametrize("with_data", [True, False])
def test_two_processes_lower_the_kl_and_match_one(with_data, converted, original, data, tmp_path):
    settings = SETTINGS | ({"data": data} if with_data else {})
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    before = contents(converted)
    done = launch_two_processes(converted, tmp_path / "two", *flags, "--json")

    stage = json.loads(done.stdout)["stages"][-1]
    assert stage["processes"] == 2
    assert stage["tokens"] == 10_900
    assert stage["after"]["kl"] < 0.97 * stage["before"]["kl"]
    teacher, start, two = map(tiny.load, (original, converted, tmp_path / "two"))
    assert tiny.kl(teacher, two) < tiny.kl(teacher, start)
    assert torch.equal(two.transformer.wte.weight, start.transformer.wte.weight)
    assert contents(converted) == before

    alone = ffn_surgery.recover(converted, tmp_path / "one", accumulation=2, **settings).stages[-1]
    assert alone.processes == 1
    assert alone.after["kl"] == pytest.approx(stage["after"]["kl"], rel=1e-3)
    assert tiny.kl(tiny.load(tmp_path / "one"), two) < 1e-3 * tiny.kl(start, two)


def test_two_processes_share_the_writing_of_targets_and_match_one(tmp_path, out):
    source, options = kinds.checkpoint("no targets", tmp_path)
    options |= {"tokens": 800, "held_out_tokens": 100, "device": "cpu"}
    ffn_surgery.convert(source, out, **options)
    options |= {"evaluations": 1, "batch_tokens": 128}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    two = json.loads(launch_two_processes(out, tmp_path / "two", *flags, "--json").stdout)[
        "stages"
    ][-1]
    one = ffn_surgery.recover(out, tmp_path / "one", accumulation=2, **options).stages[-1]
    assert two["processes"] == 2
    assert two["curve"][-1]["kl"] == pytest.approx(one.curve[-1].kl, rel=1e-2)
    assert one.curve[-1].kl != one.before["kl"]


@pytest.mark.parametrize("rate", [0.5, 1e30])
def test_a_run_that_only_does_harm_returns_the_starting_model(rate, converted, data, out):
    settings = SETTINGS | {"learning_rate": rate, "tokens": 2000}
    stage = ffn_surgery.recover(converted, out, data=data, **settings).stages[-1]
    assert stage.after == stage.before
    assert (out / "model.safetensors").read_bytes() == (
        converted / "model.safetensors"
    ).read_bytes()


def test_the_default_rate_lowers_the_kl(converted, data, out):
    settings = SETTINGS | {"learning_rate": None}
    stage = ffn_surgery.recover(converted, out, data=data, **settings).stages[-1]
    assert stage.after["kl"] < stage.before["kl"]


def test_recovery_keeps_the_dtype_and_can_be_repeated(converted, data, tmp_path):
    ffn_surgery.export(converted, tmp_path / "half", dtype="bfloat16")
    ffn_surgery.recover(tmp_path / "half", tmp_path / "once", data=data, **SETTINGS)
    report = ffn_surgery.recover(tmp_path / "once", tmp_path / "twice", data=data, **SETTINGS)
    assert [stage.command for stage in report.stages] == ["convert", "export", "recover", "recover"]
    # What the first run reported is what it saved.
    assert report.stages[-1].before == report.stages[-2].after
    assert tiny.load(tmp_path / "twice").dtype == torch.bfloat16


def test_an_original_that_was_moved_and_resharded_is_accepted(converted_copy, original, data, out):
    moved = tiny.save(tiny.load(original), out.with_name("moved"), max_shard_size="50KB")
    ffn_surgery.recover(converted_copy, out, original=moved, data=data, **SETTINGS)
    assert ffn_surgery.evaluate(out, data=data, tokens=500).tokens == 500
