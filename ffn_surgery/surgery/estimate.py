"""What a conversion will take, counted from the plan."""

import time

import torch
from torch import nn

from ffn_surgery.config import InspectOptions
from ffn_surgery.fit.problem import CHUNK_ROWS
from ffn_surgery.models.load import Loader
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.device import fast_products
from ffn_surgery.runtime.memory import RESIDENT_BYTES, available_memory
from ffn_surgery.surgery.pilot import pilot_tokens
from ffn_surgery.surgery.sensitivity import gradient_tokens
from ffn_surgery.surgery.site import Estimate, Plan
from ffn_surgery.surgery.taps import HELD_BYTES
from ffn_surgery.tasks.choose import task_class
from ffn_surgery.tasks.task import Subject

_LIBRARY_BYTES = 700 << 20
# Of each token's state: a block's inputs and targets, as read and as whitened.
_LEAST_COPIES = 4
# The share of a large product's speed that a conversion keeps up.
_EFFICIENCY = 0.7
# Decoding a token costs about this many forward passes over it.
_SAMPLING_COST = 2.5


def estimate(plan: Plan, loader: Loader, options: InspectOptions, device: torch.device) -> Estimate:
    """Data with fewer tokens than were asked for takes less."""
    skeleton, even = loader.skeleton, task_class(Subject.of(loader)).even
    features, blocks = plan.features, plan.block_parameters
    hidden = max((site.hidden for site in plan.sites), default=0)
    head = max((m.out_features for m in skeleton.modules() if isinstance(m, nn.Linear)), default=0)

    inheriting = 10 * 4 * max(CHUNK_ROWS, 2 * features) * hidden
    solving = max(inheriting, 3 * 8 * hidden**2 + 4 * 4 * CHUNK_ROWS * hidden)
    predicting = 5 * 4 * options.batch_tokens * head + HELD_BYTES
    working = _LIBRARY_BYTES + 2 * RESIDENT_BYTES + max(solving, predicting)
    # The original, the blocks, and the export once it is loaded to be checked.
    weights = 4 * (plan.parameters_before + blocks + plan.parameters_after)
    on_disk = working + weights > (options.memory or available_memory())
    # Three saved outputs, old and new; and the rows as read, balanced and whitened.
    activations = 4 * options.tokens * features * (9 if even else 16)
    stored = 4 * (blocks + plan.parameters_after)
    # What a backward pass keeps of each block's layer.
    kept = 4 * options.batch_tokens * sum(10 * s.features + 3 * s.hidden for s in plan.sites)
    on_device = 4 * (plan.parameters_before + blocks) + max(solving, predicting - HELD_BYTES + kept)
    return Estimate(
        device_memory=0 if device.type == "cpu" else on_device,
        memory=working + weights * (not on_disk),
        disk=activations + stored + weights * on_disk,
        seconds=round(2 * _products(plan, skeleton, options, even, head) / _speed(device)),
        weights_on_disk=on_disk,
    )


def least_disk(plan: Plan, dtype: torch.dtype, cost: Estimate) -> int:
    """What is certain to be needed, however little data there is and whatever is already done."""
    weights = 4 * (plan.parameters_before + plan.parameters_after) * cost.weights_on_disk
    return plan.parameters_after * dtype.itemsize + weights


def least_activations(plan: Plan, tokens: int) -> int:
    """The bytes on disk that these tokens are sure to take, even if only half reach a block."""
    return 4 * tokens * min(site.features for site in plan.sites) * _LEAST_COPIES


def _products(
    plan: Plan, skeleton: nn.Module, options: InspectOptions, even: bool, head: int
) -> float:
    """Multiplications in all, as if every token went through every layer."""
    tables = sum(m.weight.numel() for m in skeleton.modules() if isinstance(m, nn.Embedding))
    features, blocks = plan.features, plan.block_parameters
    mlps = sum(site.parameters_before for site in plan.sites)
    body = plan.parameters_before - tables
    forward, tokens = body + head * features, options.tokens
    passes: float = 2 * gradient_tokens(tokens, features, even) + 3 * options.held_out_tokens
    breadth = RECIPE.convert_breadth if options.breadth is None else options.breadth
    passes += _SAMPLING_COST * tokens * even * (breadth if options.data else 1)
    solves = sum(
        min(tokens, RECIPE.solve_rows_per_unit * site.hidden * (2 - even)) * site.hidden**2
        + 3 * site.hidden**3
        for site in plan.sites
    )
    replays, steps = 2 * body - mlps + blocks, 7 / 3 * blocks * options.epochs
    measured = RECIPE.effect_share * tokens
    if options.allocate:
        pilot, measured = pilot_tokens(plan.sites, tokens)
        solves *= 2
        tokens += round(pilot)
    passes += measured * (1 + len({site.layer for site in plan.sites}))
    return forward * passes + tokens * (replays + steps) + solves


def _speed(device: torch.device) -> float:
    """Operations a second."""
    # A GPU needs a large product to show its speed.
    for size in (512,) if device.type == "cpu" else (512, 2048, 4096):
        x, times = torch.ones(size, size, device=device), []
        with fast_products(device):
            for _ in range(8):
                started = time.perf_counter()
                nn.functional.linear(x, x, None)[0, 0].item()
                times.append(time.perf_counter() - started)
        if min(times) > 1e-3:
            break
    return _EFFICIENCY * 2 * size**3 / min(times)
