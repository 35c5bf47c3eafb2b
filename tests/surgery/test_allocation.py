"""--allocate: the same total, shared out by what each layer's error does to the output."""

import itertools
import random

import pytest
import tiny
import torch

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.report import tables
from ffn_surgery.surgery.allocation import allocate, narrowest_within, predicted, scaled_costs
from ffn_surgery.surgery.site import Site


def site(name, features, hidden):
    paths = dict.fromkeys(("layer", "first", "activation", "second", "activation_name"), name)
    numbers = dict.fromkeys(("exact_width", "width", "parameters_before", "parameters_after"), 0)
    shape = {"features": features, "hidden": hidden, "bias": True, "down_bias": True}
    return Site(**paths, **numbers, **shape).with_width(2 * hidden // 3)


def problem(seed, shapes):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sites = [site(str(index), *shape) for index, shape in enumerate(shapes)]
    costs = (torch.rand(3 * s.hidden // 4, generator=generator).sort().values for s in sites)
    fits = dict(zip(sites, costs, strict=True))
    return fits, {each: 10 ** rng.uniform(-1, 1) for each in sites}


@pytest.mark.parametrize("seed", range(6))
def test_no_other_widths_of_that_total_are_better(seed):
    fits, effects = problem(seed, [(8, 12)] * 3)

    def distance(widths):
        rows = zip(fits.values(), effects.values(), widths, strict=True)
        return sum(float(each[: 12 - w].sum() / each[:4].sum()) * e for each, e, w in rows)

    widths, gain = allocate(scaled_costs(fits, effects))
    others = (each for each in itertools.product(range(3, 13), repeat=3) if sum(each) == 24)
    assert sum(widths) == 24
    assert distance(widths) == pytest.approx(min(map(distance, others)))
    assert gain == pytest.approx(1 - distance(widths) / sum(effects.values()), abs=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_blocks_of_several_sizes_keep_the_total_to_a_unit(seed):
    fits, effects = problem(seed, [(96, 384), (192, 768), (192, 768), (384, 1536)])
    new = [
        s.with_width(w)
        for s, w in zip(fits, allocate(scaled_costs(fits, effects)).widths, strict=True)
    ]
    before, after = (sum(each.parameters_after for each in sites) for sites in (fits, new))
    assert abs(after - before) <= 3 * 384 + 2
    assert all(each.hidden / 4 <= each.width <= each.hidden for each in new)


def test_nothing_moves_where_nothing_has_an_effect_or_nothing_is_dropped():
    fits, effects = problem(0, [(8, 12)] * 3)
    assert allocate(scaled_costs(fits, dict.fromkeys(fits, 0.0))) == ([8, 8, 8], 0)
    whole = {each.with_width(12): fit for each, fit in fits.items()}
    costs = scaled_costs(whole, dict(zip(whole, effects.values(), strict=True)))
    assert allocate(costs) == ([12, 12, 12], 0)


@pytest.mark.parametrize("seed", range(6))
def test_the_narrowest_widths_spend_an_allowance_and_no_more(seed):
    costs = scaled_costs(*problem(seed, [(8, 12)] * 3))
    allowance = 0.4 * predicted(costs, [8] * 3)
    widths = narrowest_within(costs, allowance)
    others = itertools.product(range(min(widths), 13), repeat=3)
    assert predicted(costs, widths) <= allowance
    assert sum(widths) == min(sum(w) for w in others if predicted(costs, w) <= allowance)
    assert narrowest_within(costs, -1) == [12] * 3


@pytest.mark.slow
def test_the_layer_that_matters_gets_the_width_and_a_report_says_so(original, data, tmp_path):
    model = tiny.load(original)
    model.transformer.h[0].mlp.c_proj.weight.data *= 0.05
    source, options = tiny.save(model, tmp_path / "uneven"), tiny.QUICK | {"data": data}
    matched = ffn_surgery.convert(source, tmp_path / "matched", **options)
    shared = ffn_surgery.convert(source, tmp_path / "shared", allocate=True, **options)

    faint, *others = (block.effect for block in matched.stages[0].blocks)
    assert faint < 0.1 * max(others)
    assert "--allocate" in tables.allocation_lines(matched.stages[0])[0]
    assert "convert --allocate" in (tmp_path / "matched/README.md").read_text()
    assert not tables.allocation_lines(shared.stages[0])

    assert shared.plan.sites[0].width < matched.plan.sites[0].width < shared.plan.sites[-1].width
    loaded = tiny.load(tmp_path / "shared")
    assert loaded.num_parameters() == shared.plan.parameters_after == matched.plan.parameters_after
    assert tiny.kl(model, loaded) < 0.7 * tiny.kl(model, tiny.load(tmp_path / "matched"))
    report = ffn_surgery.recover(tmp_path / "shared", tmp_path / "after", data=data, tokens=2000)
    assert report.plan == shared.plan


def test_uneven_widths_need_the_custom_format(tmp_path, out):
    source = tiny.save(tiny.model("arcee"), tmp_path / "arcee")
    assert ffn_surgery.inspect(source).format == "llama"
    assert ffn_surgery.inspect(source, allocate=True).format == "custom"
    with pytest.raises(SurgeryError, match="--allocate gives each block a width"):
        ffn_surgery.convert(source, out, allocate=True, format="native")
