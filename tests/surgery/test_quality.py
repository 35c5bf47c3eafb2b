"""The quality of the method as a whole. A worse method fails these."""

import json
from dataclasses import asdict

import pytest
import tiny
from ablations import ABLATIONS

import ffn_surgery
from ffn_surgery.recipe import RECIPE


@pytest.fixture(scope="module")
def kl(data, tmp_path_factory):
    """As in a real model, errors add up over the layers, and some directions matter most."""
    folder = tmp_path_factory.mktemp("quality")
    model = tiny.model("gpt2", n_layer=4, tie_word_embeddings=False)
    model.lm_head.weight.mul_(3)[:, 4:] *= 0.05
    source = tiny.save(model, folder / "source")
    options = tiny.QUICK | {"data": data, "tokens": 12_000, "held_out_tokens": 3000}
    return lambda name: ffn_surgery.convert(source, folder / name, **options).stages[0].after["kl"]


@pytest.fixture(scope="module")
def usual(kl):
    return kl("usual")


def test_the_method_is_as_good_as_it_was(usual):
    assert usual < 1.2 * 0.00256


@pytest.mark.parametrize("name", ["no Fisher metric", "no error correction", "no refinement"])
def test_the_method_is_much_worse_without_an_ingredient(name, kl, usual):
    with ABLATIONS[name]():
        assert kl(name) > 1.2 * usual


def test_a_report_records_the_recipe(converted, data, out):
    ffn_surgery.recover(converted, out, data=data, **tiny.BRIEF)
    stages = json.loads((out / "report.json").read_text())["stages"]
    recipe = json.loads(json.dumps(asdict(RECIPE)))
    windows = {"training_windows": recipe["short_windows"]}
    assert [stage["recipe"] for stage in stages] == [recipe, recipe | windows]
