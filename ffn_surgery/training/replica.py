"""One process's part of a model: all of it, a DDP copy, or its FSDP2 shards."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ffn_surgery.models.linears import is_linear, word_table
from ffn_surgery.models.load import Loader, joint_sha256, weight_digest, weights_sha256
from ffn_surgery.runtime.device import fast_products
from ffn_surgery.runtime.forward import tensors_in
from ffn_surgery.training.launch import Cluster

_CONTAINERS = nn.ModuleList, nn.ModuleDict


class _Root(nn.Module):
    """What DDP and FSDP2 wrap. It is given a function, so a task may use any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[Any], Any]) -> Any:
        return work(self.model)


def _has_rows(weight: Tensor) -> bool:
    return bool(weight.ndim and weight.numel())


def trained_weights(model: PreTrainedModel, words: bool, tied: bool) -> dict[str, nn.Parameter]:
    """All but the output head, which gains nothing; tables other than the `words`, some of which
    are constants; and single numbers and empty weights, which cannot be sharded.

    `tied` includes words that are also the head.
    """
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    head = model.get_output_embeddings()
    of_head = {*head.parameters()} if head else set()
    kept = of_head | {weight for table in tables for weight in table.parameters()}
    if words and (tied or word_table(model) not in of_head):
        kept -= {word_table(model)}
    return {name: w for name, w in model.named_parameters() if _has_rows(w) and w not in kept}


type Chooser = Callable[[PreTrainedModel], dict[str, nn.Parameter]]


@dataclass
class Replica:
    """`sha256` is of the weights as they were loaded."""

    model: PreTrainedModel
    layers: list[Any]
    sha256: str
    _root: Any
    _cluster: Cluster
    _trains: bool

    @classmethod
    def load(
        cls, loader: Loader, cluster: Cluster, folder: Path, trains: Chooser | None = None
    ) -> "Replica":
        """`trains` picks the weights that get gradients."""
        if cluster.sharded:
            return cls._load_sharded(loader, cluster, folder, trains)
        model = loader.model(torch.device("cpu"))
        sha256, root = weights_sha256(model), _Root(model.to(cluster.device))
        for weight in trains(model).values() if trains else ():
            weight.requires_grad_(True)
        return cls(model, layers_of(model), sha256, root, cluster, bool(trains))

    @classmethod
    def _load_sharded(
        cls, loader: Loader, cluster: Cluster, folder: Path, trains: Chooser | None
    ) -> "Replica":
        """A layer is read, and all but this process's rows are let go, before the next is read."""
        world, digests = cluster.world, list[bytes]()
        policy = MixedPrecisionPolicy(
            torch.bfloat16 if cluster.bfloat16 else None, torch.float32, cast_forward_inputs=False
        )
        mesh = init_device_mesh(cluster.device.type, (world.size,))
        with loader.in_parts(folder) as (model, read):
            for weight in trains(model).values() if trains else ():
                weight.requires_grad_(True)
            layers, root = layers_of(model), _Root(model)
            for part in (*layers, root):
                digests += map(weight_digest, world.shard(read(part)))
                whole = {weight for weight in part.parameters() if not _has_rows(weight)}
                for weight in whole:
                    weight.data = weight.data.to(cluster.device)
                fully_shard(part, mesh=mesh, mp_policy=policy, ignored_params=whole)
        sha256 = joint_sha256(each for share in world.all_gather(lambda: digests) for each in share)
        return cls(model, layers, sha256, root, cluster, bool(trains))

    @cached_property
    def _parallel(self) -> Any:
        if self._cluster.layout != "DDP":
            return self._root
        # Unrouted experts and idle cross-attention get no gradient in a step.
        return DistributedDataParallel(
            self._root,
            broadcast_buffers=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._cluster.device.type, torch.bfloat16, self._cluster.bfloat16)

    @torch.no_grad()
    def use[Result](self, work: Callable[[Any], Result]) -> Result:
        """`work(model)`, without gradients. Only sharded weights are not at hand in float32."""
        if not self._cluster.sharded:
            return work(self.model)
        with self._autocast():
            result: Result = self._root(work)
        # Or the next pass would use these gathered weights, even after an update.
        if self._trains:
            self._root.reshard()
        return result

    def backward[Result](
        self, work: Callable[[Any], tuple[Tensor, Result]], is_last: bool
    ) -> Result:
        """Add the gradient of the loss that `work(model)` returns first; return the rest."""
        waits = self._cluster.layout == "DDP" and not is_last
        with self._parallel.no_sync() if waits else nullcontext():
            with self._autocast():
                loss, rest = self._parallel(work)
            loss.backward()
        return rest

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Hold every layer whole, so that each process can write text at its own pace."""
        with ExitStack() as stack:
            for layer in self.layers if self._cluster.sharded else ():
                layer.set_reshard_after_forward(False)
                layer.unshard()
                stack.callback(layer.set_reshard_after_forward, True)
                stack.callback(layer.reshard)
            yield

    def give_idle_weights_gradients(self) -> None:
        """FSDP2 adds up the gradients that there are, so every process must have the same ones."""
        for layer in self.layers if self._cluster.sharded else ():
            layer.register_forward_hook(_touch_every_weight, prepend=True)


def _touch_every_weight(layer: nn.Module, args: Any, output: Any) -> None:
    if torch.is_grad_enabled():
        weights = (weight for weight in layer.parameters() if weight.requires_grad)
        tensors_in(output)[0].add_(0 * sum(weight.flatten()[0] for weight in weights))


def layers_of(model: nn.Module) -> list[nn.Module]:
    """What is sharded, recomputed, compiled and matched: the outermost members of lists that hold
    a linear layer and share no weight with others.
    """

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)

    def stands_alone(module: nn.Module) -> bool:
        is_block = not isinstance(module, _CONTAINERS) and not is_linear(module)
        own = all(everywhere[weight] == count for weight, count in uses(module).items())
        return is_block and own and any(map(is_linear, module.modules()))

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if isinstance(parent, nn.ModuleList) and stands_alone(child):
                yield child
            else:
                yield from within(child)

    return list(within(model))


def recompute_activations(layer: nn.Module, device: torch.device) -> None:
    """transformers' own switch works only with dropout on."""
    layer.forward = partial(
        checkpoint,
        layer.forward,
        use_reentrant=False,
        # The second run must take the same path through the products as the first.
        context_fn=lambda: (nullcontext(), fast_products(device)),
    )
