"""A converted model loads again after its layers are rearranged, or as a part of another."""

import copy
import json
import shutil

import answers
import pytest
import tiny
import torch
import transformers as tf
from helpers import edit_json, python
from safetensors.torch import load_file, save_file

import ffn_surgery

TRUST = {"trust_remote_code": True}
BRIEF = tiny.BRIEF | {"epochs": 0.1}
IDS = {"input_ids": tiny.ids() % 300}


@pytest.fixture(scope="module")
def berts(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("berts")
    source = answers.save(answers.bert(tf.BertForMaskedLM, num_hidden_layers=3), folder / "source")
    ffn_surgery.convert(source, folder / "whole", data=data, **BRIEF)
    ffn_surgery.convert(source, folder / "part", data=data, exclude="layer.0", width=1, **BRIEF)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("order", [[1, 2], [0], [2, 1, 0], [0, 1, 1, 0, 2]], ids=str)
@pytest.mark.parametrize("name", ["whole", "part"])
def test_layers_may_be_dropped_repeated_or_moved(name, order, berts, tmp_path, out):
    model = tf.AutoModelForMaskedLM.from_pretrained(berts / name, **TRUST)
    layers = model.bert.encoder.layer
    model.bert.encoder.layer = torch.nn.ModuleList(copy.deepcopy(layers[at]) for at in order)
    model.config.num_hidden_layers = len(order)
    saved = answers.save(model, tmp_path / "saved")
    shutil.copy(berts / name / "report.json", saved)
    assert ffn_surgery.export(saved, out).stages[-1].weights_changed == (sorted(order) != [0, 1, 2])
    for folder in (saved, out):
        loaded = tf.AutoModelForMaskedLM.from_pretrained(folder, **TRUST)
        assert loaded(**IDS).logits.equal(model(**IDS).logits)
    assert tf.AutoModel.from_pretrained(saved, **TRUST)(**IDS)[0].equal(model.bert(**IDS)[0])


def test_layers_may_be_repeated_in_the_files(converted_vit, tmp_path):
    folder = shutil.copytree(converted_vit, tmp_path / "deeper")
    weights = load_file(converted_vit / "model.safetensors")
    again = {key.replace(".0.", ".2."): t.clone() for key, t in weights.items() if ".0." in key}
    save_file(weights | again, folder / "model.safetensors")
    edit_json(folder / "config.json", num_hidden_layers=3)
    deeper = tf.AutoModel.from_pretrained(folder, **TRUST).state_dict()
    added = [key for key in deeper if ".2." in key]
    assert any("gate_proj" in key for key in added)
    assert all(deeper[key].equal(deeper[key.replace(".2.", ".0.")]) for key in added)


RELOAD = """
import sys, torch, transformers
from safetensors.torch import load_file
folder, auto = sys.argv[1:]
inputs = load_file(f"{folder}.safetensors")
wanted = inputs.pop("logits")
try:
    transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    getattr(transformers, auto).from_pretrained(folder, trust_remote_code=False)
except OSError as error:
    assert "trust_remote_code=True" in str(error)
else:
    sys.exit("It loaded without its code.")
for _ in range(2):
    model = getattr(transformers, auto).from_pretrained(folder, trust_remote_code=True)
    torch.testing.assert_close(model(**inputs).logits, wanted)
    model.save_pretrained(folder := folder + " again")
assert "ffn_surgery" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "vision"])
def test_a_composed_encoder_decoder_loads_in_a_new_process(
    kind, berts, converted_vit, converted, out
):
    trust = {"encoder_trust_remote_code": True, "decoder_trust_remote_code": True}
    inputs = {"decoder_input_ids": IDS["input_ids"].clone()}
    if kind == "text":
        parts, auto, inputs = (
            (berts / "part", berts / "whole"),
            "AutoModelForSeq2SeqLM",
            inputs | IDS,
        )
        model = tf.EncoderDecoderModel.from_encoder_decoder_pretrained(*map(str, parts), **trust)
    else:
        auto, inputs["pixel_values"] = "AutoModelForImageTextToText", torch.randn(2, 3, 64, 64)
        encoder = tf.AutoModel.from_pretrained(converted_vit, **TRUST)
        decoder = tiny.load(converted, add_cross_attention=True)
        model = tf.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder)
    copy.deepcopy(model.eval()).save_pretrained(out)
    save_file(inputs | {"logits": model(**inputs).logits.detach()}, f"{out}.safetensors")
    python("-c", RELOAD, out, auto, cwd=out.parent)


def test_format_3_is_exported_with_format_4s_names(converted_vit, tmp_path, out):
    old = shutil.copytree(converted_vit, tmp_path / "old")
    model = tf.AutoModelForImageClassification.from_pretrained(converted_vit, **TRUST)
    save_file(model.state_dict(), old / "model.safetensors")
    ours = json.loads((converted_vit / "config.json").read_text())["swiglu"]
    blocks = [{key: spec[key] for key in spec if key != "stored_as"} for spec in ours["blocks"]]
    edit_json(old / "config.json", swiglu={"format_version": 3, "own_code": {}, "blocks": blocks})
    ffn_surgery.export(old, out)
    before, wanted, got = (load_file(f / "model.safetensors") for f in (old, converted_vit, out))
    assert before.keys() != wanted.keys() == got.keys()
    assert all(got[key].equal(wanted[key]) for key in wanted)
    exported = json.loads((out / "config.json").read_text())["swiglu"]
    assert exported | {"record": None} == ours | {"record": None}
