"""The method with one ingredient taken out. Each is a patch, so the package needs no switches."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from ffn_surgery.fit import block
from ffn_surgery.surgery import distil, rows
from ffn_surgery.tasks.batch import Demand

Patch = AbstractContextManager[Any]


def _changing(name: str, change: Callable[[Any], Any]) -> Callable[[], Patch]:
    """Change one argument of every call to `fit_block`."""
    position = ["mlp", "rows", "metric", "leverage", "recipe"].index(name)

    def fit(*arguments: Any) -> block.Fitted:
        changed = list(arguments)
        changed[position] = change(changed[position])
        return block.fit_block(*changed)

    return lambda: patch.object(distil, "fit_block", fit)


def _correcting(share: float) -> Callable[[], Patch]:
    def aimed(*arguments: Any) -> Any:
        *others, _, advance = arguments
        return rows.corrective_rows(*others, share, advance)  # type: ignore[call-arg]

    return lambda: patch.object(distil, "corrective_rows", aimed)


def _unvaried() -> Patch:
    of = Demand.of
    return patch.object(Demand, "of", lambda *a, **k: replace(of(*a, **k), varied=False))


ABLATIONS: dict[str, Callable[[], Patch]] = {
    "no refinement": lambda: patch.object(block, "refine", lambda start, *_: start),
    "no variety": _unvaried,
    "no error correction": _correcting(0),
    "no limit on error correction": _correcting(1),
    "no token weights": _changing("rows", lambda r: replace(r, weights=torch.ones(len(r)))),
    "no Fisher metric": _changing("metric", lambda metric: torch.eye(len(metric))),
    "no leverage": _changing("leverage", torch.ones_like),
}
