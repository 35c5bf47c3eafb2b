"""Replace a model's MLPs one by one, each fitted to make up for the errors of those before it."""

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
from ffn_surgery.runtime.progress import log, progress
from ffn_surgery.runtime.step_cache import Entry
from ffn_surgery.surgery.replay import Replay, adds_to_the_stream, can_skip_finished
from ffn_surgery.surgery.rows import corrective_rows, own_rows, seen_inputs
from ffn_surgery.surgery.sensitivity import Calibration, sensitivities
from ffn_surgery.surgery.site import Site
from ffn_surgery.surgery.verify import check_grafts, mlp_at

# Reading a layer's activations takes about as long as this many epochs of refinement.
_CAPTURE_COST = 1.7


@flushing_denormals()
def distil(
    original: PreTrainedModel, on: Calibration, dtypes: Dtypes, epochs: float
) -> tuple[PreTrainedModel, dict[Site, Fitted]]:
    """The converted model, which shares all its other weights with the unchanged original.

    Its blocks are added to the original's `dtypes`.
    The processes share the passes over the data. The main one fits each block.
    """
    task, batches, sites, offload, world = on.task, on.batches, on.sites, on.offload, on.world
    cache, seed, device = on.cache, on.seed, original.device
    with fast_products(device):
        measured = sensitivities(original, on)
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
    budget = 0 if task.even else count_tokens(batches)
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
                rows = corrective_rows(teacher, student, site, mlp, sensitivity, task, captured)
            else:
                if site not in seen:
                    experts = [s for s in sites if s.routed and s.layer == site.layer]
                    seen = seen_inputs(teacher, experts if site.routed else [site], measured, on)
                rows = own_rows(site, mlp, seen, generator, offload)
                captured(1)
        return world.on_main(lambda: fit_to(cast(Rows, rows), site, generator))

    def fit_to(rows: Rows, site: Site, generator: torch.Generator) -> Entry:
        mlp, sensitivity = mlp_at(original, site), measured[site]
        settings = Settings(site.width, epochs, site.gate, task.regularization, budget)
        how = sensitivity.metric, sensitivity.leverage, settings, generator
        fitted = fit_block(mlp, rows, *how, lambda share: advance(share * epochs))
        errors = {name: torch.tensor(getattr(fitted, name)) for name in ERRORS}
        return fitted.block.cpu().state_dict() | errors | {"unit_costs": fitted.unit_costs}

    fits, store = {}, offload.weight_store()
    names = [f"fitting {site.first}" for site in sites]
    unfinished = sum(not cache.has(name) for name in names)
    with (
        progress("Fitting blocks", unfinished * (_CAPTURE_COST + epochs)) as advance,
        torch.no_grad(),
    ):
        for index, site in enumerate(sites):
            entry = cache.load_or_compute(names[index], partial(fit, index, site))
            errors = {name: float(entry.pop(name)) for name in ERRORS}
            unit_costs = entry.pop("unit_costs")
            block = new_block(site.spec(), device="meta")
            block.load_state_dict(entry, assign=True)
            _inherit_dtypes(block, original, site, dtypes)
            # Rounded now, so that later blocks correct the rounding too.
            round_to(block, dtypes)
            for weight in block.parameters():
                weight.data = store.keep(weight.data)
            graft(converted, site.spec(), placed(block.requires_grad_(False), device))
            fits[site] = Fitted(block, unit_costs, **errors)
    check_grafts(converted, task.subject.probe.inputs, sites)
    return converted, fits


def _inherit_dtypes(block: SwiGLU, original: PreTrainedModel, site: Site, dtypes: Dtypes) -> None:
    first, second = module_at(original, site.first), module_at(original, site.second)
    gate, up = block.gated.gate_proj, block.gated.up_proj
    for new, old in ((gate, first), (up, first), (block.down_proj, second)):
        for name, weight in new.named_parameters():
            dtypes.assign(weight, dtypes.of(getattr(old, name)))
