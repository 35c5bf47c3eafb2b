"""Step through a model layer by layer, at the cost of one pass over the data.

The model's own forward always runs, so masks, positions and whatever else it prepares are right
for any architecture. Finished layers return at once with the saved output of the latest of them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from ffn_surgery.data.batch import Batch
from ffn_surgery.errors import REPORT_IT, SurgeryError
from ffn_surgery.modeling_swiglu import gated_slot, module_at
from ffn_surgery.models.linears import is_linear
from ffn_surgery.models.patching import replaced_forward
from ffn_surgery.runtime.distributed import ONE_PROCESS, World
from ffn_surgery.runtime.forward import tensors_in
from ffn_surgery.runtime.offload import IN_MEMORY, Offload
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.site import Site
from ffn_surgery.surgery.trace import is_transparent
from ffn_surgery.surgery.verify import agree, as_rows, observe

_ADDITIONS = torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor


class ResidualWatch(TorchDispatchMode):
    """`stream` is the output plus all that is added to it before anything else is done to it.

    First it may be multiplied by a `scale` for each feature, as LayerScale does. So
    `stream = scale * output + rest` always holds. If the output is normed first, rest is 0.
    """

    stream: Tensor
    scale: Tensor | None = None
    _followed: Tensor | None = None
    _untouched = True

    def following(self, output: Tensor) -> Self:
        # Copies, because later steps may work in place.
        self.stream, self._followed = output.clone(), output
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if uses := sum(tensor is self._followed for tensor in tensors_in(args)):
            adds = func in _ADDITIONS and uses == 1 and not kwargs
            scales = (
                self._untouched and func is torch.ops.aten.mul.Tensor and self._takes_scale(args)
            )
            self._untouched &= not (adds or scales)
            # A copy on another device is being saved, and is no part of the stream.
            keeps = is_transparent(func) and result.device == self.stream.device
            if (adds or scales or keeps) and result.numel() == self.stream.numel():
                self.stream, self._followed = result.clone().reshape(self.stream.shape), result
            else:
                self._followed = None
        return result

    def _takes_scale(self, factors: Any) -> bool:
        features = self.stream.shape[-1:]
        for factor in tensors_in(factors):
            if isinstance(factor, nn.Parameter) and factor.shape == features:
                self.scale = factor.detach()
        return self.scale is not None


class Capture(NamedTuple):
    """One MLP's input and output, and the residual stream once that is added: (rows, d)."""

    inputs: Tensor
    outputs: Tensor
    stream: Tensor
    # (d,), if the output is multiplied by it before it is added.
    scale: Tensor | None


class _LayerDone(BaseException):
    """Ends a forward pass early. It is no Exception, so that a model's code cannot swallow it."""


def _copy_to(device: torch.device | str, nested: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), nested)


def _constant(output: Any, *args: Any, **kwargs: Any) -> Any:
    return output


class Replay:
    """Reads the sites of one model, in the order that they run, on a process's share of batches."""

    def __init__(
        self,
        model: PreTrainedModel,
        batches: Sequence[Batch],
        sites: Sequence[Site],
        skip_finished: bool,
        offload: Offload = IN_MEMORY,
        world: World = ONE_PROCESS,
    ) -> None:
        self.indices, batches = world.shard(range(len(batches))), world.shard(batches)
        self.model, self.batches, self.sites, self.world = model, batches, list(sites), world
        self.skip_finished, self.offload = skip_finished, offload
        self._finished: set[str] = set()
        # For each batch, the latest output of each stack of layers.
        self._saved: list[dict[str, Any]] = [{} for _ in batches]
        # And of the parts, such as attention, that ran ahead of an MLP that was left out.
        self._ahead: list[dict[nn.Module, Any]] = [{} for _ in batches]
        # And of the front ends that ran ahead of every layer.
        self._fronts: list[dict[nn.Module, Any]] = []

    def read(self, site: Site, without_mlp: bool = False) -> Iterator[Capture]:
        """One capture for each batch. `without_mlp` leaves the MLP's output out of the stream."""
        position = self.sites.index(site)
        settled = position if without_mlp else position + 1
        unsettled = {later.layer for later in self.sites[settled:]}
        finishing = {earlier.layer for earlier in self.sites[:settled]} - unsettled - self._finished
        if not self.skip_finished:
            finishing = set()
        store, fronts = self.offload.store(), self._front_ends(site)
        beside = self._beside_the_mlp(site) if without_mlp else ()
        for index, (batch, saved) in enumerate(zip(self.batches, self._saved, strict=True)):
            with ExitStack() as stack:
                latest = self._fast_forward(stack, saved, finishing)
                is_new = index == len(self._fronts)
                known = self._ahead[index] | ({} if is_new else self._fronts[index])
                for part, output in _copy_to(self.model.device, known).items():
                    stack.enter_context(replaced_forward(part, partial(_constant, output)))
                front = self._ahead_of(stack, site, fronts if is_new else ())
                ahead = self._ahead_of(stack, site, beside)
                capture = self._capture(stack, site, batch, without_mlp)
            self._fronts += [tree_map_only(Tensor, store.keep, front)] * is_new
            saved |= tree_map_only(Tensor, store.keep, latest)
            self._ahead[index] = tree_map_only(Tensor, store.keep, ahead)
            yield capture
        self._finished |= finishing

    @torch.no_grad()
    def read_inputs(self, sites: Sequence[Site]) -> Iterator[dict[Site, Tensor]]:
        """For each batch, the rows that reach each site in a whole pass, over all its calls."""

        def record(calls: list[Tensor], module: nn.Module, args: Any) -> None:
            calls.append(as_rows(args[0]))

        for batch in self.batches:
            seen = {
                site: [torch.zeros(0, site.features, device=self.model.device)] for site in sites
            }
            with ExitStack() as stack:
                for site, calls in seen.items():
                    hook = partial(record, calls)
                    stack.enter_context(self._module(site.first).register_forward_pre_hook(hook))
                batch.run(self.model)
            yield {site: torch.cat(calls) for site, calls in seen.items()}

    def _module(self, path: str) -> nn.Module:
        return module_at(self.model, path)

    def _fast_forward(
        self, stack: ExitStack, saved: dict[str, Any], finishing: set[str]
    ) -> dict[str, Any]:
        """What it returns will hold the outputs of the layers that are finishing."""
        latest: dict[str, Any] = {}

        def save(key: str, module: nn.Module, args: Any, output: Any) -> None:
            latest[key] = _copy_to("cpu", output)

        restored = _copy_to(self.model.device, saved)
        for layer in self._finished | finishing:
            key, module = layer.rpartition(".")[0], self._module(layer)
            if layer in finishing:
                stack.enter_context(module.register_forward_hook(partial(save, key)))
            else:
                stack.enter_context(replaced_forward(module, partial(_constant, restored[key])))
        return latest

    def _beside(self, root: nn.Module, path: str) -> list[nn.Module]:
        """The largest parts of `root` that lie off the way to this module."""
        inner = self._module(path)
        way = [each for each in root.modules() if inner in each.modules()]
        parts = (child for each in way[:-1] for child in each.children())
        return [part for part in parts if part not in way and self.skip_finished]

    def _beside_the_mlp(self, site: Site) -> list[nn.Module]:
        parts = self._beside(self._module(site.layer), site.first)
        return [part for part in parts if any(map(is_linear, part.modules()))]

    def _front_ends(self, site: Site) -> list[nn.Module]:
        """A stack of convolutions over raw audio costs as much as several layers."""
        layers = {self._module(each.layer) for each in self.sites}
        return [
            part
            for part in self._beside(self.model, site.layer)
            if any(isinstance(each, nn.Conv1d) and each is not part for each in part.modules())
            and layers.isdisjoint(part.modules())
        ]

    def _ahead_of(
        self, stack: ExitStack, site: Site, parts: Sequence[nn.Module]
    ) -> dict[nn.Module, Any]:
        """What it returns will hold the outputs of those parts that ran once, before the MLP."""
        ran: dict[nn.Module, list[Any]] = defaultdict(list)
        ahead: dict[nn.Module, Any] = {}
        noting = stack.enter_context(ExitStack())

        def note(module: nn.Module, args: Any, output: Any) -> None:
            ran[module].append(_copy_to("cpu", output))

        def settle(module: nn.Module, args: Any) -> None:
            # A copy of the MLP's output would lead the ResidualWatch off the stream.
            noting.close()
            for part, (output, *again) in ran.items():
                # Attention maps would take far more disk than they save time.
                if not again and sum(t.numel() for t in tensors_in(output)) <= 2 * args[0].numel():
                    ahead[part] = output

        for part in parts:
            noting.enter_context(part.register_forward_hook(note))
        stack.enter_context(self._module(site.first).register_forward_pre_hook(settle))
        return ahead

    @torch.no_grad()
    def _capture(self, stack: ExitStack, site: Site, batch: Batch, without_mlp: bool) -> Capture:
        first, second, layer = map(self._module, (site.first, site.second, site.layer))
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []
        watch = ResidualWatch()

        def follow(module: nn.Module, args: Any, output: Tensor) -> None:
            outputs.append(as_rows(output))
            stack.enter_context(watch.following(output))

        def stop(*_: Any) -> None:
            raise _LayerDone

        def zeros(features: int, x: Tensor) -> Tensor:
            return x.new_zeros(*x.shape[:-1], features)

        def unless_ours(activate: Any, z: Tensor) -> Tensor:
            """Other parts may share the activation, and they still need it."""
            return z if inputs and not outputs else activate(z)

        if without_mlp:
            stack.enter_context(replaced_forward(first, partial(zeros, site.hidden)))
            stack.enter_context(replaced_forward(second, partial(zeros, site.features)))
            activation = self._module(site.activation)
            if gated_slot(site.spec()) == site.first and isinstance(activation, nn.Module):
                own = activation.forward
                stack.enter_context(replaced_forward(activation, partial(unless_ours, own)))
        stack.enter_context(
            first.register_forward_pre_hook(lambda _, x: inputs.append(as_rows(x[0])))
        )
        stack.enter_context(second.register_forward_hook(follow))
        stack.enter_context(layer.register_forward_hook(stop))
        with suppress(_LayerDone):
            batch.run(self.model)
        if len(inputs) != 1:
            raise SurgeryError(
                f"{site.first} runs {len(inputs)} times on some inputs, and once on others.",
                REPORT_IT,
            )
        return Capture(inputs[0], outputs[0], watch.stream.reshape(inputs[0].shape), watch.scale)


def _sketch(rows: Tensor) -> Tensor:
    mixing = torch.randn(rows.shape[1], 8, generator=torch.Generator().manual_seed(0))
    return rows @ mixing.to(rows)


def _adds_up(whole: Capture, rest: Capture) -> bool:
    added = whole.outputs if whole.scale is None else whole.outputs * whole.scale
    return agree(rest.stream + added, whole.stream, tolerance=1e-5)


def adds_to_the_stream(model: PreTrainedModel, batch: Batch, site: Site) -> bool:
    """Whether the stream is the MLP's output plus a rest that is the same without it."""
    replay = Replay(model, [batch], [site], skip_finished=False)
    (whole,), (rest,) = replay.read(site), replay.read(site, without_mlp=True)
    return _adds_up(whole, rest)


def can_skip_finished(model: PreTrainedModel, batch: Batch, sites: Sequence[Site]) -> bool:
    """Whether skipping finished layers changes nothing.

    It does change things where a layer passes on more than its output. Such a model is run from
    the start for every site, which is slower and always right.
    """
    # A sketch of each input is compared, so that memory does not grow with depth.
    expected = observe(model, batch.load(), [site.first for site in sites], batch.seed, _sketch)
    teacher, student = (Replay(model, [batch], sites, skip_finished=True) for _ in range(2))

    def is_unchanged(site: Site) -> bool:
        (whole,), (rest,) = teacher.read(site), student.read(site, without_mlp=True)
        return _adds_up(whole, rest) and all(
            agree(_sketch(each.inputs), expected[site.first][0], tolerance=1e-5)
            for each in (whole, rest)
        )

    try:
        return all(map(is_unchanged, sites))
    except (
        RuntimeError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        SurgeryError,
    ) as error:
        # A model may choke on a skipped layer, but a fault of the device says nothing of that.
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or "device" in str(
            error
        ):
            raise
        log(f"Skipping finished layers fails with {type(error).__name__}: {str(error)[:200]}")
        return False
