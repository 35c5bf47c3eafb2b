from unittest.mock import Mock

import pytest
import tiny
import torch
import transformers
from helpers import ROOT, edit_json, python
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, GPT2LMHeadModel, pipeline

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.exporting import save, verify

GATE = "transformer.h.0.mlp.c_fc.gate_proj.weight"


def trusted_config(folder):
    return AutoConfig.from_pretrained(folder, trust_remote_code=True)


STOCK_LOADERS = {
    "auto": AutoModelForCausalLM.from_pretrained,
    "auto, distrusting": lambda f: AutoModelForCausalLM.from_pretrained(f, trust_remote_code=False),
    "base model": AutoModel.from_pretrained,
    "class": GPT2LMHeadModel.from_pretrained,
    "class, trusting": lambda f: GPT2LMHeadModel.from_pretrained(f, trust_remote_code=True),
    "any size": lambda f: GPT2LMHeadModel.from_pretrained(f, ignore_mismatched_sizes=True),
    "class, our config": lambda f: GPT2LMHeadModel.from_pretrained(
        f, config=trusted_config(f), ignore_mismatched_sizes=True
    ),
    "pipeline": lambda f: pipeline("text-generation", str(f)),
}


def rewrite_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture(scope="module")
def resaved(converted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resaved")
    return tiny.save(tiny.load(converted), folder)


@pytest.mark.slow
def test_it_works_without_ffn_surgery(converted, tmp_path):
    done = python(ROOT / "tests/plain_user.py", converted, tmp_path / "copy", cwd=tmp_path)
    assert done.stdout == "ok\n"


def test_the_modeling_file_is_the_packages_own(converted):
    source = ROOT / "ffn_surgery/modeling_swiglu.py"
    assert (converted / source.name).read_bytes() == source.read_bytes()


@pytest.mark.parametrize("folder", ["converted", "resaved"])
@pytest.mark.parametrize("loader", STOCK_LOADERS)
def test_a_loader_that_skips_our_code_raises_with_the_advice(loader, folder, request):
    with pytest.raises((OSError, ValueError), match="trust_remote_code=True"):
        STOCK_LOADERS[loader](request.getfixturevalue(folder))


def test_our_config_alone_gives_the_swiglu_model_or_raises(converted):
    # Some releases of transformers remember the classes of a config that was once trusted.
    try:
        model = AutoModelForCausalLM.from_pretrained(converted, config=trusted_config(converted))
    except (OSError, ValueError) as error:
        assert "trust_remote_code=True" in str(error)
    else:
        assert tiny.kl(tiny.load(converted), model) == 0


def test_a_stock_config_cannot_load_it_either(converted, original):
    with pytest.raises(RuntimeError, match="mismatch"):
        GPT2LMHeadModel.from_pretrained(converted, config=AutoConfig.from_pretrained(original))


@pytest.mark.parametrize(
    "head", ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
)
def test_every_head_gets_the_swiglu_weights(head, converted):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(
        converted, trust_remote_code=True
    )
    stored = load_file(converted / "model.safetensors")[GATE]
    assert torch.equal(model.base_model.h[0].mlp.c_fc.gate_proj.weight, stored)


@pytest.mark.parametrize("key", [GATE, "transformer.ln_f.weight"])
def test_a_missing_tensor_raises(key, converted_copy):
    rewrite_weights(converted_copy, lambda weights: weights.pop(key))
    with pytest.raises(OSError, match=key):
        tiny.load(converted_copy)


def test_it_trains_with_gradient_checkpointing(converted):
    model = tiny.load(converted).train()
    model.gradient_checkpointing_enable()
    model(tiny.ids(), labels=tiny.ids()).loss.backward()
    assert model.get_parameter(GATE).grad.abs().sum() > 0


@pytest.mark.parametrize("fault", ["weights", "config"])
def test_a_faulty_save_is_never_published(fault, converted, out, monkeypatch):
    write = save._write

    def write_wrongly(model, loader, plan, dtypes, folder, shard_size):
        write(model, loader, plan, dtypes, folder, shard_size)
        if fault == "weights":
            rewrite_weights(folder, lambda weights: weights[GATE].mul_(1.001))
        else:
            edit_json(folder / "config.json", layer_norm_epsilon=0.1)

    monkeypatch.setattr(save, "_write", write_wrongly)
    with pytest.raises(SurgeryError, match=r"changed in saving|outputs differ"):
        ffn_surgery.export(converted, out)
    assert not out.exists()


def test_export_changes_the_dtype_and_keeps_the_record(converted, data, out):
    report = ffn_surgery.export(converted, out, dtype="bfloat16")
    assert [stage.command for stage in report.stages] == ["convert", "export"]
    assert tiny.load(out).dtype == torch.bfloat16
    before, after = (ffn_surgery.evaluate(m, data=data, tokens=500) for m in (converted, out))
    assert after.metrics["kl"] == pytest.approx(before.metrics["kl"], rel=0.1)


def test_export_shards_the_weights(converted, out):
    ffn_surgery.export(converted, out, max_shard_size="50kb")
    assert len(list(out.glob("*.safetensors"))) > 2
    assert tiny.kl(tiny.load(converted), tiny.load(out)) == 0


@pytest.mark.parametrize(("factor", "cause"), [(1e7, "not finite"), (3e4, "activations overflow")])
def test_a_dtype_that_overflows_is_refused(factor, cause, converted_copy, out):
    rewrite_weights(converted_copy, lambda weights: weights[GATE].mul_(factor))
    with pytest.raises(SurgeryError, match=cause):
        ffn_surgery.export(converted_copy, out, dtype="float16")
    assert not out.exists()


@pytest.mark.parametrize("stored", [{"other": torch.ones(2)}, {"pooler": torch.zeros(2)}])
def test_a_lost_or_changed_weight_of_another_head_is_noticed(stored, tmp_path):
    save_file(stored, tmp_path / "model.safetensors")
    verify.verify_spare(stored, tmp_path)
    with pytest.raises(SurgeryError, match="pooler was lost or changed"):
        verify.verify_spare({"pooler": torch.ones(2)}, tmp_path)


def test_only_a_missing_float16_kernel_excuses_the_overflow_check(monkeypatch):
    def failing_with(message):
        monkeypatch.setattr(verify, "probe_outputs", Mock(side_effect=RuntimeError(message)))
        return verify._overflows(torch.nn.Identity(), {}, [])

    assert not failing_with("\"fft\" not implemented for 'Half'")
    with pytest.raises(RuntimeError, match="token_type_ids"):
        failing_with("token_type_ids has the wrong shape")
