"""The method with one ingredient taken out: a change to the recipe, or else a patch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from ffn_surgery.fit import block
from ffn_surgery.recipe import RECIPE, Regularization
from ffn_surgery.surgery import distil

type Ablation = Callable[[], AbstractContextManager[Any]]

_PRESETS = {name: each for name, each in vars(RECIPE).items() if isinstance(each, Regularization)}


def recipe(**changes: Any) -> AbstractContextManager[Any]:
    return patch.dict(vars(RECIPE), vars(replace(RECIPE, **changes)))


def _presets(**changes: Any) -> Ablation:
    return lambda: recipe(**{name: replace(each, **changes) for name, each in _PRESETS.items()})


def _unweighted(mlp: Any, rows: Any, *others: Any) -> block.Fitted:
    return block.fit_block(mlp, replace(rows, weights=torch.ones(len(rows))), *others)


ABLATIONS: dict[str, Ablation] = {
    "no refinement": lambda: patch.object(block, "refine", lambda start, *_: start),
    "no Fisher metric": _presets(metric_damping=1e9),
    "no error correction": _presets(correction=0),
    "no token weights": lambda: patch.object(distil, "fit_block", _unweighted),
    "no leverage": _presets(leverage_power=0),
    "no preset": _presets(**vars(RECIPE.one_job)),
    "no thinning": _presets(most_rows_per_unit=None),
    "no made-up rows": lambda: patch.object(block, "balanced", lambda mlp, rows, *_: rows),
    "no softening": lambda: recipe(fisher_temperature=1),
    "no part of the way": lambda: recipe(shares_of_the_way=(1,)),
    "no limits on damping": lambda: recipe(largest_usual_square=1e9, most_up_damping=1e9),
    "no variety": lambda: recipe(text_surplus=0, variety_candidates=1),
    "no short windows": lambda: recipe(short_windows=()),
    "no openings": lambda: recipe(openings_share=0),
    "no long rows": lambda: recipe(long_share=0, padded_long_share=0),
    "no twos": lambda: recipe(twos_share=0),
    "no clip speeds": lambda: recipe(clip_speeds=(1, 1, 1)),
    "no running on": lambda: recipe(run_on_to=0, full_run_on_every=10**9),
}
