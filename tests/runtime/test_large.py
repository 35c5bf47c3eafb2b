"""Weights and activations on disk, and runs that are killed."""

import subprocess
import sys
import time
import weakref

import kinds
import psutil
import pytest
import tiny
import torch
from helpers import write_jsonl
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.data import text_dataset
from ffn_surgery.models import streaming
from ffn_surgery.runtime import memory, offload
from ffn_surgery.runtime.memory import available_memory
from ffn_surgery.surgery import distil, taps


def assert_close_weights(one, other):
    one, other = (load_file(folder / "model.safetensors") for folder in (one, other))
    torch.testing.assert_close(one, other, atol=1e-4, rtol=1e-4)


def same_weights(one, other):
    one, other = (load_file(folder / "model.safetensors") for folder in (one, other))
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_weights_on_disk_give_the_same_model(dtype, data, tmp_path, monkeypatch, capsys):
    source = tiny.save(tiny.model("gpt2").to(dtype), tmp_path / "source", max_shard_size="50KB")
    ffn_surgery.convert(source, tmp_path / "memory", data=data, **tiny.QUICK)
    assert "from disk" not in capsys.readouterr().err
    monkeypatch.setattr(taps, "HELD_BYTES", 0)
    ffn_surgery.convert(source, tmp_path / "disk", data=data, memory="1MB", **tiny.QUICK)
    assert "from disk" in capsys.readouterr().err
    assert same_weights(tmp_path / "memory", tmp_path / "disk")
    left = {path.name for path in (tmp_path / "disk.work").iterdir()}
    assert left == {"original.json", "ffn_surgery.rows"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentiment", "translation", "photos", "speech"])
def test_other_kinds_of_model_convert_from_disk(name, tmp_path, monkeypatch):
    source, options = kinds.checkpoint(name, tmp_path)
    ffn_surgery.convert(source, tmp_path / "memory", **options, **kinds.QUICK)
    monkeypatch.setattr(taps, "HELD_BYTES", 0)
    ffn_surgery.convert(source, tmp_path / "disk", memory="1MB", **options, **kinds.QUICK)
    # A classifier's product with one row rounds differently with the weights' alignment in memory.
    assert_close_weights(tmp_path / "memory", tmp_path / "disk")
    assert name == "sentiment" or same_weights(tmp_path / "memory", tmp_path / "disk")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentiment", "translation"])
def test_streamed_weights_give_the_same_model(name, tmp_path, monkeypatch, capsys):
    source, options = kinds.checkpoint(name, tmp_path)
    ffn_surgery.convert(source, tmp_path / "whole", **options, **kinds.QUICK)
    monkeypatch.setattr(streaming, "free_memory", lambda device: 50_000)
    ffn_surgery.convert(source, tmp_path / "streamed", **options, **kinds.QUICK)
    assert "sent there" in capsys.readouterr().err
    assert_close_weights(tmp_path / "whole", tmp_path / "streamed")


def test_streaming_copies_a_matrix_once_and_holds_few_through_a_backward_pass():
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5))).requires_grad_(False)
    x, copies = torch.randn(3, 8, requires_grad=True), []
    (expected,) = torch.autograd.grad(layers(x).sum(), x)

    class Device(TorchDispatchMode):
        """Like a GPU, it cannot multiply by a matrix that was not sent to it."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                assert args[-1].data_ptr() not in {layer.weight.data_ptr() for layer in layers}
                copies.append(weakref.ref(args[-1]))
            return result

    with Device(), streaming.Streaming(torch.device("cpu"), 2 * layers[0].weight.nbytes) as mode:
        mode.place(layers)
        torch.testing.assert_close(torch.autograd.grad(layers(x).sum(), x)[0], expected)
        assert (len(copies), sum(copy() is not None for copy in copies)) == (10, 2)
        before = layers[0](x), layers[0](x)
        assert copies[-1]() is copies[-2]()
        layers[0].weight.zero_()
        assert not torch.equal(layers[0](x), before[0])


@pytest.mark.parametrize("count", [0, 1, 500])
def test_gathering_by_stretches_is_indexing(count, tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "_STRETCH_BYTES", 100)
    tensor, indices = torch.randn(300, 3), torch.randint(300, (count,))
    assert torch.equal(offload.Offload(tmp_path).gathered(tensor, indices), tensor[indices])


def test_a_store_and_a_join_keep_values_shapes_and_types(tmp_path):
    on_disk = offload.Offload(tmp_path)
    tensors = [
        torch.randn(3, 5).T,
        torch.tensor(True),
        torch.zeros(0, 4),
        torch.randn(7).bfloat16(),
        torch.arange(3_000_000),
        torch.ones(1).expand(9),
    ]
    store = on_disk.store()
    for kept, tensor in zip([store.keep(each) for each in tensors], tensors, strict=True):
        assert kept.dtype == tensor.dtype
        assert torch.equal(kept, tensor)
    parts = [(torch.randn(count, 2), torch.arange(count)) for count in (3, 0, 5)]
    assert all(map(torch.equal, on_disk.joined(iter(parts)), offload.IN_MEMORY.joined(parts)))
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux is trimmed")
def test_pages_that_were_read_are_handed_back(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "RESIDENT_BYTES", 1 << 24)
    store, process = offload.Offload(tmp_path), psutil.Process()
    kept = store.store().keep(torch.ones(1 << 25, dtype=torch.int32))
    before = process.memory_info().shared
    with store.trimmer.running():
        assert kept.max() == 1
        deadline = time.monotonic() + 30
        while process.memory_info().shared > before + kept.nbytes / 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert kept.min() == 1


@pytest.mark.parametrize(
    ("line", "path"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_schedulers_limit_counts(line, path, tmp_path):
    for name, text in ("proc/self/cgroup", line), (f"sys/fs/cgroup/{path}", "12345\n"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("max\n")
    assert available_memory(tmp_path) == 12345


def test_inspect_estimates_the_cost(original):
    usual, longer, cramped = (
        ffn_surgery.inspect(original, **options).estimate
        for options in ({"device": "cuda:99"}, {"tokens": 10**9}, {"memory": "1MB"})
    )
    assert longer.memory == usual.memory > cramped.memory
    assert longer.disk > 1000 * usual.disk
    assert longer.seconds > usual.seconds
    assert cramped.weights_on_disk > usual.weights_on_disk


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a conversion that stops in its second block. Returns the list of later fits."""

    def run(*arguments, **options):
        fits, fit_block = [], distil.fit_block

        def counted(*given):
            fits.append(1)
            if stop and len(fits) == 2:
                raise KeyboardInterrupt
            return fit_block(*given)

        stop = True
        monkeypatch.setattr(distil, "fit_block", counted)
        with pytest.raises(KeyboardInterrupt):
            ffn_surgery.convert(*arguments, **options)
        stop = False
        fits.clear()
        return fits

    return run


def test_a_resumed_run_repeats_nothing_and_gives_the_same_model(
    original, out, tmp_path, interrupt, monkeypatch
):
    whole = ffn_surgery.convert(original, tmp_path / "whole", **tiny.QUICK)
    fits = interrupt(original, out, **tiny.QUICK)
    assert not out.exists()
    monkeypatch.setattr(
        text_dataset, "sample_tokens", lambda *_, **__: pytest.fail("sampled again")
    )
    resumed = ffn_surgery.convert(original, out, **tiny.QUICK)
    assert len(fits) == 1
    assert same_weights(out, tmp_path / "whole")
    assert resumed.stages[0].blocks == whole.stages[0].blocks
    assert not (tmp_path / "out.work/finished_steps").exists()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["options", "data", "weights"])
def test_a_changed_run_starts_afresh(change, original_copy, out, tmp_path, interrupt):
    def write(seed):
        return write_jsonl(tmp_path / "d.jsonl", [{"text": t} for t in tiny.sentences(400, seed)])

    options = tiny.QUICK | {"data": write(0)}
    fits = interrupt(original_copy, out, **options)
    write(int(change == "data"))
    if change == "weights":
        tiny.save(tiny.model("gpt2", initializer_range=0.1), original_copy)
    ffn_surgery.convert(original_copy, out, **options | {"seed": int(change == "options")})
    assert len(fits) == 2


def test_a_damaged_step_is_named(original, data, out, interrupt):
    interrupt(original, out, data=data, **tiny.QUICK)
    for path in out.with_name("out.work").glob("finished_steps/*"):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SurgeryError, match="is damaged"):
        ffn_surgery.convert(original, out, data=data, **tiny.QUICK)


@pytest.mark.slow
def test_a_killed_process_resumes(data, out, tmp_path, capsys):
    source = tiny.save(tiny.model("gpt2", n_layer=8), tmp_path / "source")
    command = "-m", "ffn_surgery", "convert", source, out, "--data", data, *tiny.QUICK_FLAGS
    with subprocess.Popen([sys.executable, *map(str, command)]) as process:
        while len(list(tmp_path.glob("out.work/finished_steps/*.safetensors"))) < 3:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    ffn_surgery.convert(source, out, data=data, **tiny.QUICK)
    assert "Resuming: fitting h.0" in capsys.readouterr().err
    ffn_surgery.convert(source, tmp_path / "whole", data=data, **tiny.QUICK)
    assert same_weights(out, tmp_path / "whole")
