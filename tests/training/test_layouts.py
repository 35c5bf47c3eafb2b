"""One process, DDP and FSDP2, on one machine or two, take the same steps."""

import json
from pathlib import Path

import kinds
import pytest
import tiny
import torch
from clusters import do, launch, launch_jobs, logged, named_weights, work
from helpers import ROOT, contents, flags

import ffn_surgery

pytestmark = pytest.mark.slow

# An odd number of batches, some padded: in the last step, a process has nothing to do.
TEXT = {"tokens": 4700, "held_out_tokens": 700, "batch_tokens": 256, "max_length": 32}
TEXT |= {"learning_rate": 2e-4, "evaluations": 2}
ROWS = {"tokens": 1500, "held_out_tokens": 300, "batch_tokens": 64}
ROWS |= {"learning_rate": 3e-5, "evaluations": 1}
EVERYTHING = {"label_weight": 0.3, "hidden_weight": 1.0, "activation_checkpointing": True}
LAYOUTS = {"ddp": "DDP", "fsdp2": "FSDP2"}


def kind(name, folder):
    (folder := folder / name).mkdir()
    source, options = kinds.checkpoint(name, folder)
    ffn_surgery.convert(source, folder / "converted", **options, **kinds.QUICK | {"tokens": 800})
    return {"converted": folder / "converted", **options, **ROWS}


def experts(folder):
    """Each token goes to one of many experts, so some get no gradient in some processes."""
    sizes = {"num_experts": 16, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    model = kinds.miniature("switch_transformers", decoder_start_token_id=0, **sizes)
    model.save_pretrained(folder / "experts")
    tiny.encoder_tokenizer("$A [SEP]").save_pretrained(folder / "experts")
    options = {"data": kinds.TRANSLATIONS(folder), "text_column": "en", "target_column": "de"}
    quick = kinds.QUICK | {"tokens": 800, "epochs": 0.1}
    ffn_surgery.convert(folder / "experts", folder / "routed", **options, **quick)
    # Routing makes the KL jump, so only the labels are sure to show a gain.
    training = {"tokens": 600, "label_weight": 0.9, "learning_rate": 1e-4}
    return {"converted": folder / "routed", **options, **ROWS | training}


def assert_same_run(out, alone, start):
    assert logged(out) == pytest.approx(logged(alone), rel=2e-3)
    assert len(logged(out)) > 3
    assert_same_weights(out, alone, start)


def assert_same_weights(out, alone, start):
    one, other, first = map(named_weights, (out, alone, start))
    apart, moved = (
        torch.stack([(each[key] - other[key]).norm() for key in other]) for each in (one, first)
    )
    # Where two eigenvalues are nearly equal, the rounding of a sum can swap a matrix's basis.
    assert apart.norm() < 0.1 * moved.norm()
    assert (apart / moved)[moved > 0].quantile(0.75) < 0.01


def check(config, jobs, folder, **how):
    """`jobs` give each of two processes its accumulation. One process does twice as much."""
    jobs = [job | {"out": folder / f"{config} {n}", "device": "cpu"} for n, job in enumerate(jobs)]
    launch_jobs(config, jobs, folder, **how)
    for number, job in enumerate(jobs):
        out, alone = job["out"], folder / f"alone {number}"
        if not alone.exists():
            do(job | {"out": alone, "accumulation": 2 * job["accumulation"]})
        assert_same_run(out, alone, job["converted"])
        stage = json.loads((out / "report.json").read_text())["stages"][-1]
        assert (stage["processes"], stage["training"]["layout"]) == (2, LAYOUTS[config])
        seen = json.loads(Path(f"{out}.seen").read_text())
        assert seen["world size"] == 2
        assert seen["student sharded"] == seen["teacher sharded"] == (config == "fsdp2")
        if config == "fsdp2":
            assert 0 < seen["most held whole"] < 0.5
        (by_one,) = json.loads(Path(f"{alone}.seen").read_text())["rows encoded"]
        assert max(seen["rows encoded"]) <= 0.8 * by_one


def test_two_processes_match_one(converted, data, tmp_path):
    text, translation = {"converted": converted, **TEXT}, kind("translation", tmp_path)
    jobs = [
        text | {"data": data, "accumulation": 1},
        text | {"data": data, "accumulation": 2, **EVERYTHING},
        text | {"accumulation": 1},
        translation | {"accumulation": 1},
        translation | {"accumulation": 2, **EVERYTHING},
        *(kind(name, tmp_path) | {"accumulation": 1} for name in ("no targets", "image-text")),
        experts(tmp_path) | {"accumulation": 1},
    ]
    for config in LAYOUTS:
        check(config, jobs, tmp_path)


def test_two_machines_match_one_process(converted, data, tmp_path):
    job = {"converted": converted, "data": data, "label_weight": 0.3, **TEXT}
    for config in LAYOUTS:
        check(config, [job | {"accumulation": n} for n in (1, 2)], tmp_path, machines=2)


def test_a_checkpoint_opens_on_another_number_of_processes(converted, data, tmp_path):
    job = {"converted": converted, "data": data, "device": "cpu", **TEXT}
    alone, out = tmp_path / "alone", tmp_path / "out"
    do(job | {"out": alone, "accumulation": 2})

    do(job | {"out": out, "accumulation": 2, "stop_after": 2})
    launch_jobs("fsdp2", [job | {"out": out, "accumulation": 1, "stop_after": 7}], tmp_path)
    latest = work(out) / "checkpoints/step-00000007"
    assert len(list(latest.glob("*.safetensors"))) == 2
    ffn_surgery.export(latest, tmp_path / "early")
    do(job | {"out": tmp_path / "brief", "accumulation": 2, "stop_after": 7})
    ffn_surgery.export(work(tmp_path / "brief"), tmp_path / "early alone")
    assert_same_weights(tmp_path / "early", tmp_path / "early alone", converted)
    do(job | {"out": out})
    assert logged(out, "start", "processes") == [1, 2, 1]
    assert_same_run(out, alone, converted)


@pytest.mark.parametrize("config", LAYOUTS)
def test_the_script_lowers_the_kl_in_bfloat16(config, converted, original, data, out):
    settings = TEXT | {"data": data, "tokens": 10_900}
    before = contents(converted)
    arguments = ROOT / "scripts/recover.py", converted, out, *flags(settings), "--json"
    stage = json.loads(launch(config, *arguments, precision="bf16"))["stages"][-1]
    assert (stage["tokens"], stage["training"]["precision"]) == (10_900, "bfloat16")
    assert stage["after"]["kl"] < 0.97 * stage["before"]["kl"]
    teacher, start, end = map(tiny.load, (original, converted, out))
    assert tiny.kl(teacher, end) < tiny.kl(teacher, start)
    assert end.transformer.wpe.weight.equal(start.transformer.wpe.weight)
    assert contents(converted) == before


def test_two_processes_convert_as_well_as_one(original, data, tmp_path):
    source, options = kinds.checkpoint("translation", tmp_path)
    experts(tmp_path)
    jobs = [
        {"model": original, "data": data, **tiny.QUICK},
        {"model": original, **tiny.QUICK},
        {"model": source, **options, **kinds.QUICK},
        {"model": tmp_path / "experts", **options, **kinds.QUICK, "epochs": 0.1},
    ]
    jobs = [
        job | {"command": "convert", "out": tmp_path / f"two {n}"} for n, job in enumerate(jobs)
    ]
    launch_jobs("ddp", jobs, tmp_path)
    for job in jobs:
        two = json.loads((job["out"] / "report.json").read_text())["stages"][-1]
        one = do(job | {"out": f"{job['out']} alone"}).stages[-1]
        assert (two["processes"], two["tokens"]) == (2, one.tokens)
        assert two["after"]["kl"] == pytest.approx(one.after["kl"], rel=0.1)
