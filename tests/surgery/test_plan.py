import pytest
import tiny
import torch
import transformers
from helpers import plan_of
from torch import nn

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.modeling_swiglu import graft
from ffn_surgery.models.probe import find_probe
from ffn_surgery.surgery.verify import check_grafts, check_mlps

VISION = {"image_size": 32, "patch_size": 8}


def plan_for(config, folder):
    """The folder has a config and no weights."""
    config.save_pretrained(folder)
    return ffn_surgery.inspect(folder)


def test_a_model_of_seven_billion_parameters_is_planned_without_weights(tmp_path):
    config = transformers.GPTNeoXConfig(
        hidden_size=4096, intermediate_size=16384, num_hidden_layers=32, num_attention_heads=32
    )
    plan = plan_for(config, tmp_path)
    assert [site.first for site in plan.sites] == [
        f"layers.{i}.mlp.dense_h_to_4h" for i in range(32)
    ]
    assert {(site.hidden, site.width) for site in plan.sites} == {(16384, 10880)}
    assert plan.parameters_before == pytest.approx(6.86e9, rel=0.01)
    assert not plan.skipped


@pytest.mark.parametrize(
    ("model_type", "overrides", "count"),
    [
        ("bert", {}, 2),
        ("distilbert", {"hidden_dim": 128}, 2),
        ("t5", {}, 4),
        ("bart", {}, 4),
        ("vit", VISION, 2),
        ("whisper", {"max_source_positions": 16}, 4),
    ],
)
def test_mlps_are_found_beyond_language_models(model_type, overrides, count, tmp_path):
    plan = plan_for(tiny.config(model_type, **overrides), tmp_path)
    assert [(site.features, site.hidden) for site in plan.sites] == [(32, 128)] * count


def test_a_position_bias_mlp_is_not_taken_for_a_feed_forward_block(tmp_path):
    config = transformers.Swinv2Config(image_size=32, embed_dim=12, depths=[2], num_heads=[2])
    plan = plan_for(config, tmp_path)
    assert [site.features for site in plan.sites] == [12, 12]
    assert {item.reason for item in plan.skipped} == {
        "it is not at the width of the residual stream"
    }


@pytest.mark.parametrize(
    ("patterns", "layers"),
    [
        ({"include": "h.1"}, [1]),
        ({"include": ["transformer.h.0", "h.1?"]}, [0, 10, 11]),
        ({"include": "h.[0-3]", "exclude": "2"}, [0, 1, 3]),
        ({"exclude": "h.?.mlp"}, [10, 11]),
    ],
)
def test_patterns_choose_layers_and_the_plan_lists_the_rest(patterns, layers, tmp_path):
    tiny.config("gpt2", n_layer=12).save_pretrained(tmp_path)
    plan = ffn_surgery.inspect(tmp_path, **patterns)
    assert [site.layer for site in plan.sites] == [f"h.{layer}" for layer in layers]
    assert len(plan.skipped) == 12 - len(layers)


@pytest.mark.parametrize("flag", ["include", "exclude"])
def test_a_pattern_that_matches_nothing_is_an_error(flag, original):
    with pytest.raises(SurgeryError, match=r"`h\.7` matches no MLP"):
        ffn_surgery.inspect(original, **{flag: ["h.0", "h.7"]})


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("llama", {}, "already gated"),
        ("gemma", {}, "already gated"),
        ("phi3", {}, "already gated"),
        ("t5", {"feed_forward_proj": "gated-gelu"}, "already gated"),
        ("mixtral", {}, "already gated"),
        ("phimoe", {}, "already gated"),
        ("poolformer", {}, "convolutions"),
        ("convnextv2", {"image_size": 32, "num_stages": 4}, "not pointwise"),
        ("gpt2", {"n_inner": 32}, "does not widen"),
    ],
)
def test_what_cannot_be_converted_is_listed_with_its_reason(
    model_type, overrides, reason, tmp_path
):
    plan = plan_for(tiny.config(model_type, **overrides), tmp_path)
    assert not plan.sites
    assert any(reason in item.reason for item in plan.skipped)


def test_linears_that_never_ran_are_listed(tmp_path):
    plan = plan_for(tiny.config("gpt2", add_cross_attention=True), tmp_path)
    assert len(plan.sites) == 2
    assert len(plan.skipped) == 6
    assert all("crossattention" in s.path and "never ran" in s.reason for s in plan.skipped)


def test_a_linear_with_a_forward_of_its_own_is_listed():
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x).roll(1, -2)

    model = tiny.model("gpt_neox")
    model.gpt_neox.layers[0].mlp.dense_4h_to_h = Adapted(128, 32)
    plan = plan_of(model)
    assert [site.layer for site in plan.sites] == ["layers.1"]
    assert [item.path for item in plan.skipped] == ["layers.0.mlp.dense_4h_to_h"]


def test_the_check_catches_an_activation_left_in_place():
    model = tiny.model("gpt2")
    sites = plan_of(model).sites
    for site in sites:
        graft(model, site.spec())
    check_grafts(model, find_probe(model).inputs, sites)
    model.transformer.h[1].mlp.act = nn.ReLU()
    with pytest.raises(SurgeryError, match=r"h\.1\.mlp\.c_proj is not fed"):
        check_grafts(model, find_probe(model).inputs, sites)


def test_the_check_catches_a_linear_that_does_more_than_its_weights_say():
    class ScaledLinear(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny.model("gpt_neox")
    model.gpt_neox.layers[0].mlp.dense_4h_to_h = ScaledLinear(128, 32)
    with torch.no_grad(), pytest.raises(SurgeryError, match="does not compute a plain MLP"):
        check_mlps(model, find_probe(model).inputs, plan_of(model).sites)
