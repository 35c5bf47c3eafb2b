"""An export outlasts the release of transformers that wrote it."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, edit_json
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForImageClassification

import ffn_surgery
from ffn_surgery.modeling_swiglu import located

WRITTEN_UNDER = ROOT / "tests/fixtures/written_under"
# What ViT's MLP might have been called in the release that wrote the file.
RENAMINGS = {
    "activation": {"activation": "{layer}.mlp.act"},
    "linears": {"first": "{layer}.mlp.up", "second": "{layer}.mlp.down"},
    "holders": {"first": "{layer}.in.w", "activation": "{layer}.in.f", "second": "{layer}.out.w"},
    "prefix": {part: f"body.{{{part}}}" for part in ("first", "activation", "second")},
}


def features(folder, auto=AutoModel, **options):
    model = auto.from_pretrained(folder, trust_remote_code=True, **options).base_model
    side = model.config.image_size
    return model(torch.arange(3.0 * side * side).sin().view(1, 3, side, side))[0]


def renamed(model, folder, renaming, **fields):
    shutil.copytree(model, folder)
    ours = json.loads((folder / "config.json").read_text())["swiglu"]
    for spec in ours["blocks"]:
        layer = spec["first"].rsplit(".", 2)[0]
        spec |= {part: path.format(layer=layer, **spec) for part, path in renaming.items()} | fields
    edit_json(folder / "config.json", swiglu=ours)
    return folder


def test_weights_keep_the_names_of_the_originals_file(converted_vit):
    old, new = (
        load_file(f / "model.safetensors")
        for f in (converted_vit.with_name("source"), converted_vit)
    )
    assert any("attention.attention.key" in key for key in old)
    assert {key.replace(".gate_proj", "").replace(".up_proj", "") for key in new} == {*old}


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForImageClassification])
@pytest.mark.parametrize("renaming", RENAMINGS)
def test_blocks_are_found_after_a_renaming(renaming, auto, converted_vit, tmp_path):
    folder = renamed(converted_vit, tmp_path / "renamed", RENAMINGS[renaming])
    assert torch.equal(features(folder, auto), features(converted_vit))


def test_a_renamed_model_is_saved_and_exported_whole(converted_vit, tmp_path, out):
    folder = renamed(converted_vit, tmp_path / "renamed", RENAMINGS["holders"])
    AutoModel.from_pretrained(folder, trust_remote_code=True).save_pretrained(tmp_path / "saved")
    ffn_surgery.export(folder, out)
    assert torch.equal(features(tmp_path / "saved"), features(converted_vit))
    assert torch.equal(features(out), features(converted_vit))


def test_a_head_that_this_release_lacks_does_not_stop_the_others(converted_vit, tmp_path):
    classes = shutil.copytree(converted_vit, tmp_path / "copy") / "swiglu_classes.py"
    assert "import ViTModel" in classes.read_text()
    classes.write_text(classes.read_text().replace("import ViTModel", "import ViTOfTomorrow"))
    assert torch.equal(
        features(classes.parent, AutoModelForImageClassification), features(converted_vit)
    )


def test_a_users_subclass_loads_the_same_weights(converted_vit):
    model = AutoModel.from_pretrained(converted_vit, trust_remote_code=True)

    class Mine(type(model)):
        def _init_weights(self, module):
            if isinstance(module, nn.Linear):
                module.weight.data.normal_()

    assert torch.equal(features(converted_vit, Mine), features(converted_vit))


def test_another_head_does_not_start_a_renamed_part_of_a_layer_afresh(converted_vit, tmp_path):
    path = shutil.copytree(converted_vit, tmp_path / "copy") / "model.safetensors"
    weights = load_file(converted_vit / path.name)
    save_file({key.replace(".query.", ".asks."): weights[key] for key in weights}, path)
    with pytest.raises(OSError, match="lacks weights"):
        features(path.parent)


def test_a_block_that_is_not_found_is_never_left_random(converted_vit, tmp_path):
    folder = renamed(
        converted_vit, tmp_path / "renamed", RENAMINGS["linears"], stored_as=["a", "b"]
    )
    with pytest.raises(OSError, match="lacks weights"):
        features(folder, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("others", [[nn.Dropout()], [nn.GELU(), nn.Tanh()]])
def test_an_activation_is_not_guessed(others):
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2), *others))
    with pytest.raises(ValueError, match="moved the activation"):
        located(model, {"first": "/0.0", "activation": "/0.act", "second": "/0.1"})


@pytest.mark.parametrize("name", ["5.17_dinov2", "5.27_dinov2", "5.17_pixio_format_3"])
def test_a_model_that_transformers_has_renamed_gives_the_same_outputs(name, out):
    """An earlier format's own code cannot follow a renaming, so it is exported first."""
    folder = WRITTEN_UNDER / name
    wanted = load_file(WRITTEN_UNDER / "features.safetensors")[name]
    ffn_surgery.export(folder, out)
    for each in [out] if "format" in name else [out, folder]:
        torch.testing.assert_close(features(each), wanted, atol=1e-4, rtol=0)
