"""The paths for other processors. Any CPU can run them, only more slowly."""

import pytest
import tiny
import torch

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.runtime import device as products
from ffn_surgery.runtime.device import choose_device

CPU = torch.device("cpu")


def pretend(monkeypatch, *features):
    monkeypatch.setattr(products, "_cpu_has", lambda *names: bool({*names} & {*features}))


@pytest.mark.parametrize("model_type", ["gpt2", "opt", "falcon"])
def test_onednn_gives_the_same_outputs(model_type, monkeypatch):
    pretend(monkeypatch, "avx512_f", "sse4a")
    calls, convolved = [], products._convolved
    monkeypatch.setattr(products, "_convolved", lambda *given: calls.append(1) or convolved(*given))
    model, ids = tiny.model(model_type), tiny.ids(8, 32)
    with products.fast_products(CPU):
        logits = model(ids).logits
    assert calls
    assert torch.allclose(logits, model(ids).logits, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("features", [("avx512_f", "sse4a"), ("avx512_bf16",)])
def test_a_conversion_is_as_good_on_each_path(features, original, data, tmp_path, monkeypatch):
    kls = []
    for index, pretended in enumerate(((), features)):
        pretend(monkeypatch, *pretended)
        report = ffn_surgery.convert(original, tmp_path / str(index), data=data, **tiny.QUICK)
        kls.append(report.stages[0].after["kl"])
    assert kls[1] == pytest.approx(kls[0], rel=0.03)
    assert "avx512_bf16" not in features or kls[1] != kls[0]


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_chosen(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr("ffn_surgery.runtime.device._DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(SurgeryError, match="cannot use it"):
        choose_device(None)
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(None).type == "cpu"
