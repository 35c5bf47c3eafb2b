"""--width and --gate."""

import pytest
import tiny
import torch
import transformers
from miniature import miniature
from torch.nn import functional

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.config import InspectOptions
from ffn_surgery.modeling_swiglu import GATES

FORMULAS = {
    "geglu": lambda z: z / 2 * (1 + ((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)).tanh()),
    "reglu": lambda z: z.clamp(min=0),
    "glu": lambda z: 1 / (1 + (-z).exp()),
    "bilinear": lambda z: z,
}


def test_the_option_offers_every_gate():
    assert {*InspectOptions.model_fields["gate"].annotation.__args__} == {*GATES}


@pytest.mark.slow
@pytest.mark.parametrize("gate", FORMULAS)
def test_a_gate_survives_export_and_computes_its_formula(gate, original, data, out, tmp_path):
    report = ffn_surgery.convert(original, out, data=data, gate=gate, **tiny.QUICK)
    assert report.plan.parameters_after == ffn_surgery.inspect(original).parameters_after
    ffn_surgery.export(out, tmp_path / "again")
    model, x = tiny.load(tmp_path / "again"), torch.randn(5, 32)
    mlp = model.transformer.h[0].mlp
    expected = mlp.c_proj(FORMULAS[gate](mlp.c_fc.gate_proj(x)) * mlp.c_fc.up_proj(x))
    assert torch.allclose(mlp(x), expected, atol=1e-5)
    assert tiny.kl(tiny.load(original), model) < 0.1


@pytest.mark.parametrize(
    ("model_type", "gate", "name"),
    [
        ("t5", "geglu", "t5"),
        ("t5", "reglu", "t5"),
        ("t5", "glu", "custom"),
        ("arcee", "geglu", "custom"),
    ],
)
def test_a_format_is_native_only_if_its_class_has_the_gate(model_type, gate, name, tmp_path):
    miniature(model_type).save_pretrained(tmp_path)
    assert ffn_surgery.inspect(tmp_path, gate=gate).format == name


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["geglu", "reglu"])
def test_a_stock_t5_loads_with_the_gate(gate, tmp_path, out):
    import kinds

    source, options = kinds.checkpoint("translation", tmp_path)
    ffn_surgery.convert(source, out, gate=gate, **options, **kinds.QUICK)
    mlp = transformers.T5ForConditionalGeneration.from_pretrained(out).encoder.block[0].layer[1]
    z = torch.linspace(-3, 3, 20)
    assert torch.allclose(mlp.DenseReluDense.act(z), FORMULAS[gate](z), atol=1e-5)
    assert not torch.allclose(functional.silu(z), FORMULAS[gate](z), atol=1e-2)


@pytest.mark.slow
def test_quality_rises_with_width_and_the_full_width_is_nearly_lossless(original, data, tmp_path):
    kls = []
    for width, units in ((32, 32), (None, 85), (1, 128)):
        out = tmp_path / str(width)
        report = ffn_surgery.convert(original, out, data=data, width=width, **tiny.QUICK)
        model = tiny.load(out)
        assert model.transformer.h[0].mlp.c_proj.in_features == units
        assert model.num_parameters() == report.plan.parameters_after
        kls.append(tiny.kl(tiny.load(original), model))
    assert kls[0] > kls[1] > 20 * kls[2]


@pytest.mark.parametrize("width", [129, 1.5, 0, -1, "wide"])
def test_a_width_that_cannot_be_is_refused(width, original):
    with pytest.raises(SurgeryError, match="width"):
        ffn_surgery.inspect(original, width=width)


def test_a_share_is_of_the_originals_units(original):
    assert {site.width for site in ffn_surgery.inspect(original, width="0.5").sites} == {64}


def test_a_format_that_fixes_the_width_gives_way_to_the_option(tmp_path):
    miniature("dinov2", hidden_size=48).save_pretrained(tmp_path)
    plan = ffn_surgery.inspect(tmp_path, width=0.5)
    assert (plan.format, 2 * plan.sites[0].width) == ("custom", plan.sites[0].hidden)
