"""SOAP over a model's weights, in any layout, with a step for each that suits its size."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

import torch
from torch import Tensor, nn

from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.training.owners import Owners
from ffn_surgery.training.shards import Owned, local, norms
from ffn_surgery.training.soap import RowScaled, Soap, rotated_sides


def gradient_norm(weights: Iterable[nn.Parameter], world: World) -> Tensor:
    """A weight that a step did not use gets zeros, in every layout."""
    gradients = []
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gradients.append(weight.grad)
    return norms(gradients, 2, world).norm()


def clip_gradients(weights: Iterable[nn.Parameter], norm: float, limit: float) -> None:
    if norm > limit:
        torch._foreach_mul_([g for w in weights if (g := local(w.grad)).numel()], limit / norm)


def typical_sizes(weights: Mapping[str, nn.Parameter], world: World) -> dict[str, float]:
    """The mean size of each weight's entries, rounded so that the order of a sum does not show."""
    sums = zip(weights.items(), norms([*weights.values()], 1, world).tolist(), strict=True)
    sizes = {name: float(f"{total / weight.numel():.3g}") for (name, weight), total in sums}
    for name in sizes:
        block = name.removesuffix("up_proj.weight")
        gate, constant = (sizes.get(block + each) for each in ("gate_proj.weight", "up_proj.bias"))
        if gate and constant:
            # Up starts as a constant, and should come to vary as the gate does.
            sizes[name] = max(sizes[name], gate * constant)
    return sizes


class Optimizer:
    """A rate is that of a matrix of the `usual_size`. If `plain`, it is Adam with one rate for all.
    If `rough`, its rotations are in bf16. `longest_sides` are the recipe's when the run began.

    Weights always hold values that `dtypes` can store, so training makes up for the rounding.
    What a step could not add to one is carried over to the next.
    """

    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        table: Tensor | None,
        dtypes: Dtypes,
        world: World,
        plain: bool = False,
        rough: bool = False,
        longest_sides: Sequence[int] = RECIPE.longest_rotated_sides,
    ) -> None:
        self._weights, self._dtypes, self._world = weights, dtypes, world
        self._owners, sizes = Owners(weights, world), typical_sizes(weights, world)
        self.usual_size = median(sizes[name] for name, w in weights.items() if w.ndim > 1)
        self._scales = {name: 1.0 if plain else sizes[name] / self.usual_size for name in weights}
        self._rules: dict[str, Soap] = {}
        for name in self._owners.mine:
            shape, device = weights[name].shape, weights[name].device
            if weights[name] is table:
                self._rules[name] = RowScaled(shape[0], device)
            else:
                sides = [] if plain else rotated_sides(shape, longest_sides)
                dtype = torch.bfloat16 if rough else torch.float32
                self._rules[name] = Soap(shape, sides, device, dtype)
        rounded = (name for name, weight in weights.items() if dtypes.of(weight) != torch.float32)
        self._carried = {name: torch.zeros_like(weights[name]) for name in rounded}

    @property
    def tensors(self) -> dict[str, Tensor | Owned]:
        """What a checkpoint must hold of it, in this process."""
        return {f"carried/{name}": each for name, each in self._carried.items()} | {
            f"{kind}/{name}": Owned(tensor)
            for name, rule in self._rules.items()
            for kind, tensor in rule.state.items()
        }

    def zero_grad(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    @torch.no_grad()
    def observe(self, work: Callable[[Soap, Tensor], object]) -> None:
        """Show each rule its gradient, and take no step."""
        for name, gradient in self._owners.gradients():
            work(self._rules[name], gradient)

    def refresh(self) -> None:
        for rule in self._rules.values():
            rule.refresh()

    def noise(self) -> float:
        """As a rule's, for all the weights together."""
        mine = [self._scales[name] * rule.noise() for name, rule in self._rules.items()]
        return float(self._world.all_reduce(torch.tensor(float(sum(mine)))))

    @torch.no_grad()
    def step(self, rate: float, number: int, earlier: int, floor: float = 0.0) -> None:
        """As a rule's update. Like the rate, the `floor` is a typical matrix's."""

        def update(name: str, gradient: Tensor) -> Tensor:
            own_floor = floor / (self._scales[name] or 1)
            return self._rules[name].update(gradient, number, earlier, own_floor)

        for name, rows in self._owners.updates(update):
            target = self._carried.get(name, self._weights[name])
            local(target).add_(rows, alpha=-rate * self._scales[name])
        self._round()

    def _round(self) -> None:
        for name, carried in self._carried.items():
            weight, exact = local(self._weights[name]), local(carried)
            exact.add_(weight)
            exact.sub_(weight.copy_(exact.to(self._dtypes.of(self._weights[name]))))

    def migrate(self, steps: int) -> None:
        """Checkpoint 1 holds Adam's moments with their bias, and weights that are not rounded."""
        for rule in self._rules.values() if steps else ():
            for kind, memory in zip(("means", "squares"), RECIPE.betas, strict=True):
                rule.state[kind] /= 1 - memory**steps
        self._round()
