"""Choose the step's size, the rate and the limits on gradients, from the model's own gradients.

An optimizer that whitens its steps holds the loss above its minimum by `rate / 4` times the sum of
its gradients' deviations, whatever the curvature. The best rates of different models lie far apart,
so the rate is chosen to make that floor a fixed share of the loss.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from statistics import fmean, median

from ffn_surgery.config import RecoverOptions
from ffn_surgery.data.batch import Batch, count_tokens
from ffn_surgery.data.dataset import Round
from ffn_surgery.data.stream import Measured
from ffn_surgery.errors import SurgeryError
from ffn_surgery.recipe import RECIPE
from ffn_surgery.report.schema import Training
from ffn_surgery.runtime.progress import progress
from ffn_surgery.training.optimizer import gradient_norm
from ffn_surgery.training.trainer import Trainer


def default_accumulation(tokens: int, batch_tokens: float, processes: int) -> int:
    """A longer run takes larger steps, and more of them."""
    return max(1, round(RECIPE.step_tokens * math.sqrt(tokens) / (batch_tokens * processes)))


def rate_for(loss: float, noise: float, steps: float, usual_size: float) -> float:
    """A longer run has time to settle from a higher floor."""
    floor = RECIPE.noise_floor * min(1.0, steps / RECIPE.steps_for_full_floor) ** 0.5
    return min(4 * floor * loss / noise if noise else 0, RECIPE.most_relative_rate * usual_size)


def planned(trainer: Trainer, first: Round, options: RecoverOptions) -> Training:
    """It changes no weight, and leaves the optimizer ready for its first step."""
    cluster, world, optimizer = trainer.cluster, trainer.world, trainer.optimizer
    batch_tokens = count_tokens(first.batches) / len(first.batches)
    each = options.accumulation or default_accumulation(options.tokens, batch_tokens, world.size)
    steps = options.tokens / (each * world.size * batch_tokens)
    count = min(RECIPE.most_trial_steps, max(2, round(RECIPE.trial_share * steps)))
    batches, losses, norms = cycle(first.batches), list[float](), list[float]()

    def observe(gather: Callable[..., object]) -> None:
        for number in range(1, count + 1):
            step: Sequence[Batch] = [*islice(batches, each * world.size)]
            losses.append(float(world.all_reduce(trainer.accumulate(step))))
            norms.append(float(gradient_norm(trainer.weights.values(), world)))
            if not math.isfinite(losses[-1] + norms[-1]):
                raise SurgeryError(
                    "The loss or its gradient is not finite before any step.",
                    "Check the data, and try without bf16: give --mlp-precision float32.",
                )
            optimizer.observe(partial(gather, count=number))
            optimizer.zero_grad()
            advance(1)

    with progress("Trying the gradients", 2 * count) as advance:
        observe(lambda rule, gradient, count: rule.gather_factors(gradient, count))
        for _ in range(2):
            optimizer.refresh()
        # Other gradients, since a basis flatters those that it was made from.
        observe(lambda rule, gradient, count: rule.gather_squares(gradient, count))
    loss = fmean(losses)
    if trainer.objective.weights.labels:
        loss *= trainer.objective.reducible_share(
            trainer.measure([Measured(trainer.task, first.held_out, len(first.held_out))])
        )
    rate = rate_for(loss, noise := optimizer.noise(), steps, optimizer.usual_size)
    usual_gradient = noise / sum(weight.numel() for weight in trainer.weights.values())
    return Training(
        layout=cluster.layout,
        precision=cluster.precision,
        optimizer="SOAP",
        batches_per_step=each * world.size,
        trial_steps=count,
        learning_rate=options.learning_rate or _rounded(rate),
        gradient_limit=_rounded(RECIPE.gradient_limit * median(norms)) or 1.0,
        gradient_floor=_rounded(RECIPE.gradient_floor * usual_gradient),
    )


def _rounded(value: float) -> float:
    """So that the order of a sum does not show in it."""
    return float(f"{value:.2g}")
