"""Find MLPs by data flow: a linear whose output passes through pointwise steps into one other."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from torch import nn
from transformers import PreTrainedModel

from ffn_surgery.modeling_swiglu import FROM_THE_TOP
from ffn_surgery.models.linears import bias_of, is_linear, weight_of
from ffn_surgery.surgery.site import Site, Skipped
from ffn_surgery.surgery.trace import Function, Step, Trace
from ffn_surgery.surgery.width import exact_width, matched_width, parameter_count

GATED = "already gated"
NEVER_RAN = "never ran on the probe input"
_SPLITS = {"split", "split_with_sizes", "slice", "select", "unbind", "chunk"}
_MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_ARITHMETIC = {"add", "add_", "sub", "mul", "mul_", "div", "div_", "neg"}


class _Unfit(Exception):
    """An MLP that cannot be converted. The message is the reason."""


def discover(model: PreTrainedModel, trace: Trace) -> tuple[list[Site], list[Skipped]]:
    """The MLPs to convert, in the order that they run, and what is left alone."""
    finder = _Finder(model, trace)
    sites: dict[str, Site] = {}
    skipped: dict[str, Skipped] = {}
    for step in trace.steps:
        path = finder.relative(step.name)
        if (step.linear or step.one_by_one) and path not in sites and path not in skipped:
            try:
                sites |= {site.first: site for site in finder.sites_from(step)}
            except _Unfit as reason:
                skipped[path] = Skipped(path=path, reason=str(reason))
    taken = {path for site in sites.values() for path in (site.first, site.second)}
    unseen = [item for item in finder.unseen() if item.path not in taken]
    return list(sites.values()), [*skipped.values(), *unseen]


def _shared_parts(*paths: str) -> list[str]:
    """The parts of the path of the innermost module that holds all of these."""
    levels = zip(*(path.split(".")[:-1] for path in paths), strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


class _Finder:
    def __init__(self, model: PreTrainedModel, trace: Trace) -> None:
        self.trace = trace
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        base = next(path for path, module in self.modules.items() if module is model.base_model)
        self.base_prefix = f"{base}." if base else ""
        self.step_index = {step: index for index, step in enumerate(trace.steps)}
        self.owners = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def relative(self, path: str) -> str:
        inside = path.startswith(self.base_prefix)
        return path.removeprefix(self.base_prefix) if inside else FROM_THE_TOP + path

    def sites_from(self, first: Step) -> list[Site]:
        """The MLP that starts at this linear, if one does; for an expert, its siblings too."""
        if (found := self._second(first)) is None:
            return []
        second, acting = found
        pair = self.modules[first.name], self.modules[second.name]
        hidden, features = weight_of(pair[0]).shape
        layer, routed = self._layer_of(first, second, features)
        if any(self.owners[id(module.weight)] > 1 for module in pair):
            raise _Unfit("its weights are tied to another module's")
        if len(self.trace.calls[pair[0]]) != len(self.trace.calls[pair[1]]):
            raise _Unfit("one of its linears also serves another part of the model")
        activation = self._activation_slot(first, acting)
        slot = self.modules[activation]
        bias, down_bias = (bias_of(module) is not None for module in pair)
        width = matched_width(features, hidden, bias, down_bias)
        # A few activations have weights, which go with them.
        lost = sum(p.numel() for p in slot.parameters() if p not in {*pair[0].parameters()})
        paths = {"first": first.name, "activation": activation, "second": second.name}
        return [
            Site(
                layer=self.relative(layer),
                **{name: self.relative(path) for name, path in each.items()},
                activation_name=slot.name if isinstance(slot, Function) else type(slot).__name__,
                routed=routed,
                features=features,
                hidden=hidden,
                bias=bias,
                down_bias=down_bias,
                exact_width=exact_width(features, hidden, bias),
                width=width,
                parameters_before=parameter_count(features, hidden, bias, down_bias, gated=False)
                + lost,
                parameters_after=parameter_count(features, width, bias, down_bias, gated=True),
            )
            for each in (self._experts_like(paths) if routed else [paths])
        ]

    def _second(self, first: Step) -> tuple[Step, list[Step]] | None:
        """The MLP's other linear and the steps that act between. None if it is nothing like one."""
        hidden, features = weight_of(self.modules[first.name]).shape[:2]
        between, ends = _downstream(first)
        acting = [step for step in between if not step.transparent]
        if len(ends) != 1 or not any(step.pointwise for step in acting):
            return None
        second = ends[0]
        if not (second.linear or second.one_by_one):
            return None
        returns = len(weight_of(self.modules[second.name])) == features
        mixing = next((step for step in acting if not step.pointwise), None)
        joined = _is_joined(first, between)
        if not (returns and hidden > features):
            if mixing or joined or not _is_nonlinear(between):
                return None
            raise _Unfit("it does not widen and then return to its input's width")
        if _is_gated(first, between):
            raise _Unfit(GATED)
        if first.one_by_one or second.one_by_one:
            raise _Unfit("it is made of convolutions, not linear layers")
        if mixing:
            raise _Unfit(f"a step between the linears is not pointwise ({mixing.name})")
        if joined:
            raise _Unfit("another input joins between the linears")
        if math.prod(second.shape[:-1]) != math.prod(first.shape[:-1]):
            raise _Unfit("it is reshaped between the linears")
        return second, acting

    def _layer_of(self, first: Step, second: Step, features: int) -> tuple[str, bool]:
        """The repeated layer that holds the MLP, and whether it sees only some of the tokens."""
        parts = _shared_parts(first.name, second.name)
        numbered = (".".join(parts[: end + 1]) for end, part in enumerate(parts) if part.isdigit())
        ancestors = [path for path in numbered if self.modules[path] in self.trace.calls]
        if not ancestors:
            raise _Unfit("it is outside the repeated layers")
        routed = len(first.shape) == 2 and "expert" in first.name.lower().replace(
            "shared_expert", ""
        )

        def is_repeated(path: str) -> bool:
            return len(set(map(type, self.modules[path.rpartition(".")[0]].children()))) == 1

        layer = (
            ancestors[0] if routed else next(filter(is_repeated, reversed(ancestors)), ancestors[0])
        )
        shapes = self.trace.calls[self.modules[layer]][0].input_shapes
        channels_first = {shape[1] for shape in shapes[:1] if len(shape) > 2}
        if features not in {shape[-1] for shape in shapes} | channels_first:
            raise _Unfit("it is not at the width of the residual stream")
        return layer, routed

    def _activation_slot(self, first: Step, acting: list[Step]) -> str:
        """The module that does all that happens between the linears, and nothing else.

        Failing that, one that does just the first linear and the activation, as ESM's does.
        """
        indices = [self.step_index[step] for step in acting]
        holders: dict[nn.Module, list[Step]] = {
            module: [self.trace.steps[index] for index in call.steps]
            for module, calls in self.trace.calls.items()
            for call in calls
            if min(indices) in call.steps and max(indices) in call.steps
        }
        exact = {m for m, steps in holders.items() if not any(step.linear for step in steps)}
        # One activation object may sit in every layer: take the slot next to this linear.
        slots = [path for path, module in self.modules.items() if module in exact]
        if not slots:
            parent = first.name.rpartition(".")[0]
            inside = [
                step for step in holders.get(self.modules[parent], ()) if not step.transparent
            ]
            if set(inside) == {first, *acting} and len(list(self.modules[parent].children())) == 1:
                return parent
            raise _Unfit("its activation is written into the model's code, with no slot to replace")
        slot = max(slots, key=lambda path: len(_shared_parts(path, first.name)))
        module, uses = self.modules[slot], len(self.trace.calls[self.modules[first.name]])
        if len(self.trace.calls[module]) > uses * sum(
            self.modules[path] is module for path in slots
        ):
            raise _Unfit("its activation module also serves another part of the model")
        return slot

    def _experts_like(self, paths: dict[str, str]) -> Iterator[dict[str, str]]:
        """The same slots in every expert of this one's group, since the probe reaches only some."""
        expert = ".".join(_shared_parts(*paths.values()))
        group = expert.rpartition(".")[0]
        shapes = [weight.shape for weight in self.modules[expert].parameters()]
        for name, sibling in self.modules[group].named_children():
            alike = [weight.shape for weight in sibling.parameters()] == shapes
            if alike and type(sibling) is type(self.modules[expert]):
                yield {slot: f"{group}.{name}{path[len(expert) :]}" for slot, path in paths.items()}

    def unseen(self) -> Iterator[Skipped]:
        """What the trace cannot vouch for: linears that never ran or are custom, and experts."""
        for path, module in self.modules.items():
            stacked = [name for name, p in module.named_parameters(recurse=False) if p.ndim > 1]
            if is_linear(module) and module not in self.trace.calls:
                reason = NEVER_RAN
            elif isinstance(module, nn.Linear) and not is_linear(module):
                reason = f"it is a {type(module).__name__}, which may be more than a linear layer"
            elif "Expert" in type(module).__name__ and stacked:
                gated = any(name.startswith(("gate", "v1")) for name in stacked)
                reason = (
                    GATED if gated else "its experts are stored as one tensor, not as linear layers"
                )
            else:
                continue
            yield Skipped(path=self.relative(path), reason=reason)


def _downstream(first: Step) -> tuple[list[Step], list[Step]]:
    """The steps from `first` to the next linears or matrix products, and those ends."""
    between: dict[Step, None] = {}
    ends: dict[Step, None] = {}
    frontier = list(first.users)
    while frontier:
        step = frontier.pop(0)
        if (
            step.linear
            or step.one_by_one
            or step.name in _MATRIX_PRODUCTS
            or "attention" in step.name
        ):
            ends[step] = None
        elif step not in between:
            between[step] = None
            frontier += step.users
    return list(between), list(ends)


def _depends_on_a_linear(step: Step) -> bool:
    seen, frontier = {step}, [step]
    while frontier:
        if (current := frontier.pop()).linear or current.one_by_one:
            return True
        frontier += set(current.sources) - seen
        seen.update(current.sources)
    return False


def _joins(step: Step, inside: set[Step]) -> bool:
    return any(source not in inside and _depends_on_a_linear(source) for source in step.sources)


def _is_joined(first: Step, between: list[Step]) -> bool:
    """Whether something that another linear made comes in on the way."""
    inside = {first, *between}
    return any(_joins(step, inside) for step in between if not step.transparent)


def _is_gated(first: Step, between: list[Step]) -> bool:
    """Whether a product joins this linear's output to another's, or to its own other half."""
    inside = {first, *between}
    halved = any(step.name in _SPLITS for step in between)
    products = (step for step in between if step.name in ("mul", "mul_") and len(step.sources) == 2)
    return any(halved or _joins(step, inside) for step in products)


def _is_nonlinear(between: list[Step]) -> bool:
    return any(
        step.pointwise and not step.transparent and step.name not in _ARITHMETIC for step in between
    )
