"""Step 4: refine all three matrices by gradient steps. Only here does up come alive."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ffn_surgery.fit.coordinates import Coordinates
from ffn_surgery.fit.problem import CHUNK_ROWS, Rows, relative_error
from ffn_surgery.fit.stepper import Stepper
from ffn_surgery.modeling_swiglu import SwiGLU
from ffn_surgery.products import rough_products
from ffn_surgery.progress import Advance
from ffn_surgery.schedule import rate_factor
from ffn_surgery.scratch import Scratch

_BATCH_ROWS = 512
_ROWS_AT_ONCE = 32 * _BATCH_ROWS
_LEAST_STEPS = 5
# With few rows, the steps overshoot. A part of the way is then still a gain.
_SHARES_OF_THE_WAY = 1.0, 0.85, 0.7, 0.5, 0.3, 0.15, 0.05


@torch.no_grad()
def refine(
    start: SwiGLU,
    train: Rows,
    validation: Rows,
    root: Tensor,
    epochs: float,
    boldness: float,
    damping: float,
    generator: torch.Generator,
    scratch: Scratch,
    advance: Advance,
) -> SwiGLU:
    """The refined block, or `start` if the validation rows speak against any change.

    `boldness` scales every rate, and `damping` is the Stepper's.
    """
    device = root.device
    sample = train.sample(max(2 * CHUNK_ROWS, 4 * len(root)), generator, scratch).to(device)
    coordinates = Coordinates(start, sample, root)
    origin = coordinates.enter(start)
    block = copy.deepcopy(origin)
    stepper = Stepper(block, coordinates.rows(sample), damping)
    train = Rows.joined(map(coordinates.rows, train.chunks(device)), scratch)

    steps = max(_LEAST_STEPS, math.ceil(epochs * len(train) / _BATCH_ROWS))
    batches = _batches(train, device, generator, scratch)
    for step, rows in zip(range(steps), batches, strict=False):
        with torch.enable_grad():
            with rough_products(device):
                outputs = block(rows.inputs)
            outputs.backward((outputs.detach() - rows.targets) * rows.weights[:, None] / len(rows))
        stepper.step(boldness * rate_factor(step, steps))
        advance(1 / steps)

    best = _part_of_the_way(origin, block, coordinates.rows(validation))
    return start if best is origin else coordinates.leave(best)


def _part_of_the_way(origin: SwiGLU, end: SwiGLU, validation: Rows) -> SwiGLU:
    best, least = origin, relative_error(origin, validation)
    for share in _SHARES_OF_THE_WAY:
        candidate = copy.deepcopy(origin)
        for weight, last in zip(candidate.parameters(), end.parameters(), strict=True):
            weight.lerp_(last, share)
        # A NaN compares false, so a run that diverges can never be chosen.
        if (error := relative_error(candidate, validation)) < least:
            best, least = candidate, error
        elif best is not origin:
            break
    return best


def _batches(
    train: Rows, device: torch.device, generator: torch.Generator, scratch: Scratch
) -> Iterator[Rows]:
    """Shuffled epochs without end. The rows may be on disk, so many are read at once, in order."""

    def shuffled(count: int, size: int) -> tuple[Tensor, ...]:
        return torch.randperm(count, generator=generator).tensor_split(math.ceil(count / size))

    while True:
        for group in shuffled(len(train), _ROWS_AT_ONCE):
            rows = train.gathered(group.sort().values, scratch).to(device)
            yield from (rows[batch] for batch in shuffled(len(rows), _BATCH_ROWS))
