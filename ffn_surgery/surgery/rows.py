"""The rows that one block is fitted to."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ffn_surgery.errors import SurgeryError
from ffn_surgery.fit.problem import CHUNK_ROWS, MLP, Rows
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.offload import Offload
from ffn_surgery.runtime.progress import Advance
from ffn_surgery.surgery.replay import Capture, Replay
from ffn_surgery.surgery.sensitivity import Calibration, Sensitivity, with_floor
from ffn_surgery.surgery.site import Site
from ffn_surgery.tasks.task import Task


def corrective_rows(
    teacher: Replay,
    student: Replay,
    site: Site,
    mlp: MLP,
    sensitivity: Sensitivity,
    task: Task,
    correction: float,
    advance: Advance,
) -> Rows | None:
    """The student's inputs, and the outputs that would take it this share of the way back to the
    teacher's stream. Only the main process gets them.
    """

    def parts() -> Iterator[tuple[Tensor, ...]]:
        reads = teacher.read(site), student.read(site, without_mlp=True)
        captures = zip(teacher.indices, teacher.batches, *reads, strict=True)
        for index, batch, wanted, have in captures:
            count = len(wanted.inputs)
            real = sensitivity.real_rows(index, batch, count).to(wanted.inputs.device)
            aligned = have.inputs.shape == wanted.inputs.shape
            have = have if aligned else wanted
            x, known = have.inputs[real], wanted.inputs[real]
            target = aim(wanted, have.stream, correction)[real]
            _require_finite(site, x, target)
            # A model that picks its top tokens may pick others once it is changed. Those rows no
            # longer pair up, so they are aimed at the MLP's own output.
            strayed = (x - known).square().sum(1) > known.square().sum(1) / 2
            strayed |= not aligned
            target[strayed] = mlp(x[strayed])
            spread = wanted.stream.var(1)
            if task.reads_images:
                # Vision transformers give a few patches huge norms, and not always the same ones.
                spread = spread.maximum(have.stream.var(1))
            yield x, target, spread[real], sensitivity.importance(index, count).to(x)[real]
            advance(1 / len(teacher.batches))

    everyones = teacher.world.stream(parts(), to_all=False)
    if not teacher.world.is_main:
        deque(everyones, maxlen=0)
        return None
    inputs, targets, spread, importance = teacher.offload.joined(everyones)
    # Norms divide the stream by its spread, so an error matters less where that is large.
    weights = (spread.median().clamp(min=1e-12) / spread).clamp(max=RECIPE.heaviest_row)
    if not task.even:
        damping = weights.clamp(max=1) if task.reads_images else 1
        weights = with_floor(importance) * damping
    return Rows(inputs, targets, weights, teacher.offload)


def aim(wanted: Capture, rest: Tensor, correction: float) -> Tensor:
    """The output that would undo this share of the error in the `rest` of the stream."""
    needed = wanted.stream - rest
    if (scale := wanted.scale) is None:
        return wanted.outputs.lerp(needed, correction)
    damped = scale.square() + RECIPE.faint_scale * scale.square().median()
    inverse = scale / damped.clamp(min=1e-30)
    return wanted.outputs + correction * (needed - scale * wanted.outputs) * inverse


def seen_inputs(
    teacher: Replay,
    sites: Sequence[Site],
    sensitivities: dict[Site, Sensitivity],
    on: Calibration,
) -> dict[Site, tuple[Tensor, Tensor]]:
    """The teacher's inputs to each of these MLPs over all its calls, and the rows' weights.

    Of a batch, no more rows are kept than it has tokens, however many layers share an MLP.
    """
    generator, store = torch.Generator().manual_seed(on.seed), teacher.offload.store()
    parts: dict[Site, list[tuple[Tensor, Tensor]]] = {site: [] for site in sites}
    mine = ([*seen.values()] for seen in teacher.read_inputs(sites))
    passes = zip(on.batches, teacher.world.stream(mine), strict=True)
    for index, (batch, seen) in enumerate(passes):
        for site, x in zip(sites, seen, strict=True):
            real = sensitivities[site].real_rows(index, batch, len(x)).nonzero()[:, 0]
            kept = real[torch.randperm(len(real), generator=generator)[: batch.tokens]]
            importance = sensitivities[site].importance(index, len(x))
            parts[site].append((store.keep(x[kept]), importance[kept]))
    joined = {site: teacher.offload.joined(each) for site, each in parts.items()}
    return {site: (x, with_floor(importance)) for site, (x, importance) in joined.items()}


def own_rows(
    site: Site,
    mlp: MLP,
    seen: dict[Site, tuple[Tensor, Tensor]],
    generator: torch.Generator,
    offload: Offload,
) -> Rows:
    """For an MLP whose errors cannot be corrected, as when it is shared or routed."""
    x, weights = seen[site]
    if others := [inputs for other, (inputs, _) in seen.items() if other != site]:
        (pool,) = offload.joined([inputs] for inputs in others)
        order = torch.randperm(len(pool), generator=generator)
        borrowed = pool[order[: RECIPE.borrowed_rows_per_unit * site.hidden]]
        (x,) = offload.joined([[borrowed], [x]])
        weights = torch.cat([weights.new_full((len(borrowed),), RECIPE.borrowed_weight), weights])
    if len(x) < 2:
        raise SurgeryError(
            f"The data never reaches {site.first}.", "Give more data, or --exclude it."
        )
    _require_finite(site, x)
    (targets,) = offload.joined([mlp(chunk.to(mlp.first))] for chunk in x.split(CHUNK_ROWS))
    return Rows(x, targets, weights, offload)


def _require_finite(site: Site, *tensors: Tensor) -> None:
    if not all(tensor.sum().isfinite() for tensor in tensors):
        raise SurgeryError(
            f"The activations at {site.first} are not finite; nothing was saved.",
            "Check that the original model runs on this data, or try a lower --max-length.",
        )
