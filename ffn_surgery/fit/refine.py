"""Step 4: refine all three matrices by gradient steps. Only here does up come alive."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from ffn_surgery.fit.coordinates import Coordinates
from ffn_surgery.fit.optimizer import UnitAdam, rate_factor
from ffn_surgery.fit.problem import CHUNK_ROWS, Rows, relative_error
from ffn_surgery.modeling_swiglu import SwiGLU
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.device import rough_products
from ffn_surgery.runtime.progress import Advance

_ROWS_AT_ONCE = 1 << 14
_LEAST_STEPS = 5


@torch.no_grad()
def refine(
    start: SwiGLU,
    train: Rows,
    validation: Rows,
    root: Tensor,
    epochs: float,
    rate_scale: float,
    damping: float,
    generator: torch.Generator,
    advance: Advance,
) -> SwiGLU:
    """The refined block, or `start` if the validation rows speak against any change.

    `rate_scale` scales every rate, and `damping` is the optimizer's.
    """
    device = root.device
    sample = train.sample(max(2 * CHUNK_ROWS, 4 * len(root)), generator).to(device)
    coordinates = Coordinates(start, sample, root)
    origin = coordinates.enter(start)
    block = copy.deepcopy(origin)
    optimizer = UnitAdam(block, coordinates.rows(sample), damping, rate_scale)
    train = train.joined(map(coordinates.rows, train.chunks(device)))

    steps = max(_LEAST_STEPS, math.ceil(epochs * len(train) / RECIPE.refine_batch_rows))
    batches = _batches(train, device, generator)
    schedule = LambdaLR(optimizer, lambda step: rate_factor(step, steps))
    for _, rows in zip(range(steps), batches, strict=False):
        with torch.enable_grad():
            with rough_products(device):
                outputs = block(rows.inputs)
            outputs.backward((outputs.detach() - rows.targets) * rows.weights[:, None] / len(rows))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        advance(1 / steps)

    best = _part_of_the_way(origin, block, coordinates.rows(validation))
    return start if best is origin else coordinates.leave(best)


def _part_of_the_way(origin: SwiGLU, end: SwiGLU, validation: Rows) -> SwiGLU:
    best, least = origin, relative_error(origin, validation)
    for share in RECIPE.shares_of_the_way:
        candidate = copy.deepcopy(origin)
        for weight, last in zip(candidate.parameters(), end.parameters(), strict=True):
            weight.lerp_(last, share)
        # A NaN compares false, so a run that diverges can never be chosen.
        if (error := relative_error(candidate, validation)) < least:
            best, least = candidate, error
        elif best is not origin:
            break
    return best


def _batches(train: Rows, device: torch.device, generator: torch.Generator) -> Iterator[Rows]:
    """Shuffled epochs without end. The rows may be on disk, so many are read at once, in order."""

    def shuffled(count: int, size: int) -> tuple[Tensor, ...]:
        return torch.randperm(count, generator=generator).tensor_split(math.ceil(count / size))

    while True:
        for group in shuffled(len(train), _ROWS_AT_ONCE):
            rows = train.gathered(group.sort().values).to(device)
            yield from (rows[batch] for batch in shuffled(len(rows), RECIPE.refine_batch_rows))
