"""Other ways to narrow an MLP, for the benchmark. Each returns a model with the plan's widths."""

import copy
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from ffn_surgery.data.batch import Batch
from ffn_surgery.fit.block import Settings, solved_block
from ffn_surgery.fit.optimizer import rate_factor
from ffn_surgery.fit.problem import MLP, Rows
from ffn_surgery.modeling_swiglu import SwiGLU, graft, module_at, new_block
from ffn_surgery.models.patching import sharing_weights
from ffn_surgery.recipe import RECIPE
from ffn_surgery.surgery.replay import Replay
from ffn_surgery.surgery.site import Site
from ffn_surgery.surgery.verify import mlp_at

type Batches = Sequence[Batch]
type Sites = Sequence[Site]

_BATCH_ROWS, _RATE = 512, 3e-3


@torch.no_grad()
def _layer_by_layer(
    original: PreTrainedModel,
    batches: Batches,
    sites: Sites,
    fit: Callable[[Site, MLP, Rows], SwiGLU],
) -> PreTrainedModel:
    """Each block is fitted to its MLP's own inputs and outputs, with no weights."""
    model, replay = sharing_weights(original), Replay(original, batches, sites, skip_finished=True)
    outputs: list[torch.Tensor] = []
    for site in sites:
        second = module_at(original, site.second)
        with second.register_forward_hook(lambda _, x, y: outputs.append(y.flatten(0, -2).clone())):
            x = torch.cat([capture.inputs for capture in replay.read(site)])
        rows = Rows(x, torch.cat(outputs), x.new_ones(len(x)))
        outputs.clear()
        graft(model, site.spec(), fit(site, mlp_at(original, site), rows))
    return model


def prune_and_refit(
    original: PreTrainedModel, batches: Batches, sites: Sites, epochs: float
) -> PreTrainedModel:
    """Optimal brain surgeon on the activations, then least squares for the down projection."""

    def fit(site: Site, mlp: MLP, rows: Rows) -> SwiGLU:
        identity, ones = torch.eye(site.features).to(mlp.first), mlp.first.new_ones(site.hidden)
        recipe = Settings(site.width, epochs, site.gate, RECIPE.one_job)
        return solved_block(mlp, rows, identity, ones, recipe, torch.Generator().manual_seed(0))[0]

    return _layer_by_layer(original, batches, sites, fit)


def random_weights(
    original: PreTrainedModel, batches: Batches, sites: Sites, epochs: float
) -> PreTrainedModel:
    """New blocks, trained with Adam on the squared error."""

    def draws(rows: Rows) -> Iterator[Rows]:
        while True:
            yield from (rows[batch] for batch in torch.randperm(len(rows)).split(_BATCH_ROWS))

    @torch.enable_grad()
    def fit(site: Site, mlp: MLP, rows: Rows) -> SwiGLU:
        block = new_block(site.spec(), device=mlp.first.device)
        optimizer = torch.optim.Adam(block.parameters(), fused=True)
        steps = max(1, round(epochs * len(rows) / _BATCH_ROWS))
        for step, batch in zip(range(steps), draws(rows), strict=False):
            optimizer.param_groups[0]["lr"] = _RATE * rate_factor(step, steps)
            nn.functional.mse_loss(block(batch.inputs), batch.targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        return block

    torch.manual_seed(0)
    return _layer_by_layer(original, batches, sites, fit)


def torch_pruning(
    original: PreTrainedModel, batches: Batches, sites: Sites, epochs: float
) -> PreTrainedModel:
    """The library's group magnitude pruner. It reads no data, and the MLP keeps its activation."""
    import torch_pruning as pruning

    model = copy.deepcopy(original)
    for site in sites:
        mlp = mlp_at(model, site)
        pair = []
        # The library does not know GPT-2's Conv1D.
        for weight, bias in (mlp.first, mlp.first_bias), (mlp.second, mlp.second_bias):
            pair.append(nn.Linear(1, 1, bias is not None))
            pair[-1].out_features, pair[-1].in_features = weight.shape
            pair[-1].weight = nn.Parameter(weight.contiguous())
            pair[-1].bias = None if bias is None else nn.Parameter(bias)  # type: ignore[assignment]
        pruning.pruner.MetaPruner(
            nn.Sequential(pair[0], nn.GELU(), pair[1]),
            mlp.first.new_zeros(1, site.features),
            importance=pruning.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=1 - (site.width + 0.5) / site.hidden,
            ignored_layers=[pair[1]],
        ).step()
        for path, linear in zip((site.first, site.second), pair, strict=True):
            parent, _, name = path.rpartition(".")
            setattr(module_at(model, parent), name, linear)
    return model


PEERS = {
    "random weights": random_weights,
    "torch-pruning": torch_pruning,
    "prune and refit": prune_and_refit,
}
