"""How far each converted layer, alone in the original, moves the model's output."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from ffn_surgery.data.batch import Batch
from ffn_surgery.fit.block import Fitted
from ffn_surgery.modeling_swiglu import graft
from ffn_surgery.models.patching import sharing_weights
from ffn_surgery.runtime.device import fast_products
from ffn_surgery.runtime.progress import progress
from ffn_surgery.surgery.sensitivity import Calibration
from ffn_surgery.surgery.site import Site


@torch.no_grad()
def output_effects(
    original: PreTrainedModel, fits: Mapping[Site, Fitted], on: Calibration
) -> dict[Site, float]:
    """The task's distance. A layer's MLPs, such as its experts, are measured together, and share
    the result by their own errors.
    """
    task, layers = on.task, defaultdict[str, list[Site]](list)
    for site in fits:
        layers[site.layer].append(site)

    def with_blocks(sites: Sequence[Site]) -> nn.Module:
        model = sharing_weights(original)
        for site in sites:
            graft(model, site.spec(), fits[site].block)
        return model

    def distances(batch: Batch) -> list[float]:
        wanted = task.predict(original, batch)
        found = [task.loss.between(task.predict(each, batch), wanted).mean() for each in models]
        advance(1)
        return [batch.predictions * max(0.0, float(each)) for each in found]

    models = [*map(with_blocks, layers.values())]
    with (
        fast_products(original.device),
        progress("Measuring each layer", len(on.world.shard(on.batches))) as advance,
    ):
        sums = torch.tensor(on.world.map(distances, on.batches)).sum(0)
    means = sums / sum(batch.predictions for batch in on.batches)
    effects: dict[Site, float] = {}
    for sites, effect in zip(layers.values(), means.tolist(), strict=True):
        errors = [fits[site].refined_error + 1e-30 for site in sites]
        effects |= {s: effect * e / sum(errors) for s, e in zip(sites, errors, strict=True)}
    return effects
