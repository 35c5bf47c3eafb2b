"""Replace a model's MLPs one by one, each fitted to make up for the errors of those before it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.data.batch import count_tokens
from ffn_surgery.fit.block import ERRORS, Fitted, Settings, fit_block
from ffn_surgery.fit.problem import Rows
from ffn_surgery.modeling_swiglu import SwiGLU, graft, module_at, new_block
from ffn_surgery.models.patching import sharing_weights
from ffn_surgery.models.streaming import placed
from ffn_surgery.runtime.device import fast_products, flushing_denormals
from ffn_surgery.runtime.precision import Dtypes, round_to
from ffn_surgery.runtime.progress import Advance, log, progress
from ffn_surgery.runtime.step_cache import Entry
from ffn_surgery.surgery.budget import Budget, Standing
from ffn_surgery.surgery.replay import Replay, adds_to_the_stream, can_skip_finished
from ffn_surgery.surgery.rows import corrective_rows, own_rows, seen_inputs
from ffn_surgery.surgery.sensitivity import Calibration, Sensitivity, sensitivities
from ffn_surgery.surgery.site import Site
from ffn_surgery.surgery.verify import check_grafts, mlp_at

# Reading a layer's activations takes about as long as this many epochs of refinement.
_CAPTURE_COST = 1.7
_STANDING = "standing"


@dataclass(frozen=True)
class Method:
    """`narrowest` is as in Settings. A `budget` chooses the widths, in place of the sites'."""

    epochs: float
    narrowest: float = 1.0
    corrects: bool = True
    budget: Budget | None = None


def distil(
    original: PreTrainedModel,
    on: Calibration,
    dtypes: Dtypes,
    method: Method,
    known: dict[Site, Sensitivity] | None = None,
) -> tuple[PreTrainedModel, dict[Site, Fitted]]:
    """The converted model, which shares all its other weights with the unchanged original.

    Its blocks are added to the original's `dtypes`. Sensitivities are measured unless `known`.
    The processes share the passes over the data. The main one fits each block.
    """
    task, batches, sites, offload, world = on.task, on.batches, on.sites, on.offload, on.world
    cache, seed, device = on.cache, on.seed, original.device
    measured, epochs = known or sensitivities(original, on), method.epochs
    regular = [site for site in sites if not (site.routed or measured[site].irregular)]
    skip_finished = len(regular) == len(sites) and can_skip_finished(original, batches[0], sites)
    if not skip_finished:
        log("This model's layers cannot be run one at a time, so conversion will be slower.")
        regular = [site for site in regular if adds_to_the_stream(original, batches[0], site)]
    converted = sharing_weights(original)
    teacher, student = (
        Replay(model, batches, sites, skip_finished, offload, world)
        for model in (original, converted)
    )
    correction = method.corrects * task.regularization.correction
    tokens = 0 if task.even else count_tokens(batches)
    seen: dict[Site, tuple[Tensor, Tensor]] = {}

    def captured(share: float) -> None:
        advance(share * _CAPTURE_COST)

    def fit(index: int, site: Site) -> Entry:
        nonlocal seen
        # Each block has its own stream, so a run that resumes draws what an unbroken one does.
        generator = torch.Generator().manual_seed(seed + 1_000_003 * (index + 1))
        mlp, sensitivity = mlp_at(original, site), measured[site]
        with fast_products(device):
            if site in regular:
                rows = corrective_rows(
                    teacher, student, site, mlp, sensitivity, task, correction, captured
                )
            else:
                if site not in seen:
                    experts = [s for s in sites if s.routed and s.layer == site.layer]
                    seen = seen_inputs(teacher, experts if site.routed else [site], measured, on)
                rows = own_rows(site, mlp, seen, generator, offload)
                captured(1)

        def fitted(width: int, advance: Advance = lambda share: None) -> Entry:
            return world.on_main(lambda: fit_to(cast(Rows, rows), site, width, generator, advance))

        if not method.budget:
            return fitted(site.width, lambda share: advance(share * epochs))
        entry, standing = method.budget.fit(site, fitted, partial(on_trial, site))
        advance(epochs)
        return entry | {_STANDING: torch.tensor(standing, dtype=torch.float64)}

    def fit_to(
        rows: Rows, site: Site, width: int, generator: torch.Generator, advance: Advance
    ) -> Entry:
        mlp, sensitivity = mlp_at(original, site), measured[site]
        settings = Settings(width, epochs, site.gate, task.regularization, tokens, method.narrowest)
        how = sensitivity.metric, sensitivity.leverage, settings, generator
        fitted = fit_block(mlp, rows, *how, advance)
        errors = {name: torch.tensor(getattr(fitted, name)) for name in ERRORS}
        return fitted.block.cpu().state_dict() | errors | {"unit_costs": fitted.unit_costs}

    def on_trial(site: Site, entry: Entry) -> PreTrainedModel:
        model = sharing_weights(converted)
        block = _block(entry, original, site, replace(dtypes, others={**dtypes.others}))
        graft(model, site.with_width(block.down_proj.in_features).spec(), placed(block, device))
        return model

    fits, store = {}, offload.weight_store()
    names = [f"fitting {site.first}" for site in sites]
    unfinished = sum(not cache.has(name) for name in names)
    with (
        flushing_denormals(),
        progress("Fitting blocks", unfinished * (_CAPTURE_COST + epochs)) as advance,
        torch.no_grad(),
    ):
        for index, site in enumerate(sites):
            entry = cache.load_or_compute(names[index], partial(fit, index, site))
            block = _block(entry, original, site, dtypes)
            for weight in block.parameters():
                weight.data = store.keep(weight.data)
            width = block.down_proj.in_features
            graft(converted, site.with_width(width).spec(), placed(block, device))
            if method.budget:
                method.budget.accept(site, width, Standing(*entry[_STANDING].tolist()))
            fits[site] = Fitted(block, entry["unit_costs"], *(float(entry[n]) for n in ERRORS))
    widths = (fit.block.down_proj.in_features for fit in fits.values())
    check_grafts(converted, task.subject.probe.inputs, [*map(Site.with_width, sites, widths)])
    return converted, fits


def _block(entry: Entry, original: PreTrainedModel, site: Site, dtypes: Dtypes) -> SwiGLU:
    """Rounded at once, so that later blocks correct the rounding too."""
    block = new_block(site.with_width(entry["down_proj.weight"].shape[1]).spec(), device="meta")
    block.load_state_dict({name: entry[name] for name in block.state_dict()}, assign=True)
    first, second = module_at(original, site.first), module_at(original, site.second)
    gate, up = block.gated.gate_proj, block.gated.up_proj
    for new, old in ((gate, first), (up, first), (block.down_proj, second)):
        for name, weight in new.named_parameters():
            dtypes.assign(weight, dtypes.of(getattr(old, name)))
    round_to(block, dtypes)
    return block.requires_grad_(False)
