"""The update of one whole tensor: SOAP (Vyas et al., 2024), which is Adam in the eigenbasis of a
matrix's two gradient factors. With no side to rotate, it is Adam.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ffn_surgery.recipe import RECIPE

# Keeps a factor's null space from turning with rounding errors.
_RIDGE = 1e-5
_TINY = 1e-30


def rotated_sides(
    shape: Sequence[int], longest: Sequence[int] = RECIPE.longest_rotated_sides
) -> list[int]:
    """A side of `n` costs `2 n²` numbers, so the longer one is soon left as it is."""
    if len(shape) != 2:
        return []
    limits = sorted(longest, reverse=shape[0] <= shape[1])
    return [side for side in (0, 1) if 1 < shape[side] <= limits[side]]


def _weight(memory: float, count: int) -> float:
    """Of the newest of `count` values in a moving mean that has no bias towards zero."""
    return (1 - memory) / (1 - memory**count)


class Soap:
    """`state` exists from the start, so that a checkpoint can be read into it. It is float32, but
    a step's products are taken in `dtype`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        sides: Sequence[int],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.state = {name: torch.zeros(*shape, device=device) for name in ("means", "squares")}
        self._sides, self._dtype = sides, dtype
        longest = max((shape[side] for side in sides), default=1)
        self._refresh_steps = RECIPE.refresh_steps * math.ceil(longest / RECIPE.refresh_side)
        for side in sides:
            self.state[f"factor{side}"] = torch.zeros(shape[side], shape[side], device=device)
            self.state[f"basis{side}"] = torch.eye(shape[side], device=device)

    def gather_factors(self, gradient: Tensor, count: int) -> None:
        weight = _weight(RECIPE.factor_memory, count)
        for side in self._sides:
            gradient = gradient.to(self._dtype)
            along = gradient.T if side else gradient
            self.state[f"factor{side}"].mul_(1 - weight).add_(along @ along.T, alpha=weight)

    def gather_squares(self, gradient: Tensor, count: int) -> Tensor:
        """Returns the gradient in the basis."""
        rotated, weight = self._rotated(gradient), _weight(RECIPE.betas[1], count)
        self.state["squares"].mul_(1 - weight).addcmul_(rotated, rotated, value=weight)
        return rotated

    def refresh(self) -> None:
        """One step of orthogonal iteration brings each basis nearer its factor's eigenvectors."""
        means, squares = self.state["means"], self.state["squares"]
        means.copy_(self._rotated(means, back=True))
        for side in self._sides:
            factor, basis = self.state[f"factor{side}"], self.state[f"basis{side}"]
            image = factor / (factor.diagonal().mean() + _TINY) @ basis + _RIDGE * basis
            order = (image * basis).sum(0).argsort(descending=True, stable=True)
            basis.copy_(torch.linalg.qr(image[:, order]).Q)
            squares.copy_(squares.index_select(side, order))
        means.copy_(self._rotated(means))

    def noise(self) -> Tensor:
        """Steps at the rate `r` keep the loss about `r / 4` times this above its minimum."""
        return self.state["squares"].sqrt().sum()

    def update(self, gradient: Tensor, step: int, earlier: int, floor: float = 0.0) -> Tensor:
        """For a rate of 1. `step` counts from 1, and `earlier` gradients were gathered before.

        A gradient under the `floor` is taken for rounding error.
        """
        rotated = self.gather_squares(gradient, earlier + step)
        means = self.state["means"].lerp_(rotated, _weight(RECIPE.betas[0], step))
        sizes = self.state["squares"].sqrt()
        usual = sizes.mean() + _TINY
        direction = means / (sizes + (RECIPE.least_gradient_share * usual + floor))
        if self._sides:
            # Nearer to Newton's step: more along flat directions, for the same noise.
            boost = (sizes / usual + RECIPE.flat_damping).rsqrt_()
            direction *= boost.mul_(usual / ((sizes * boost).mean() + _TINY))
        update = self._rotated(direction, back=True)
        self.gather_factors(gradient, earlier + step)
        # The first bases rest on few gradients.
        if self._sides and (step % self._refresh_steps == 0 or step in (5, 10)):
            self.refresh()
        return update

    def _rotated(self, matrix: Tensor, back: bool = False) -> Tensor:
        for side in self._sides:
            basis, matrix = self.state[f"basis{side}"].to(self._dtype), matrix.to(self._dtype)
            basis = basis.T if back else basis
            matrix = matrix @ basis if side else basis.T @ matrix
        return matrix.float()


class RowScaled(Soap):
    """For a table of embeddings. A word that is seldom seen takes small steps."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.state, self._sides = {"squares": torch.zeros(rows, 1, device=device)}, ()

    def gather_squares(self, gradient: Tensor, count: int) -> Tensor:
        squares = gradient.norm(dim=1, keepdim=True).square() / gradient.shape[1]
        self.state["squares"].lerp_(squares, _weight(RECIPE.betas[1], count))
        return gradient

    def refresh(self) -> None:
        """It has no basis."""

    def update(self, gradient: Tensor, step: int, earlier: int, floor: float = 0.0) -> Tensor:
        self.gather_squares(gradient, earlier + step)
        squares = self.state["squares"]
        sizes = (squares + RECIPE.rare_word_damping * squares.mean() + _TINY).sqrt()
        return gradient.div_(sizes + floor)
