"""Find MLPs by data flow: a linear whose output passes through pointwise steps into one other."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from torch import nn
from transformers import PreTrainedModel

from ffn_surgery.surgery.linears import bias_of, is_linear, weight_of
from ffn_surgery.surgery.site import Site, Skipped
from ffn_surgery.surgery.trace import Step, Trace
from ffn_surgery.width import exact_width, matched_width, parameter_count

GATED = "already gated"
NEVER_RAN = "never ran on the probe input"

_SPLITS = {"split", "split_with_sizes", "slice", "select", "unbind", "chunk"}
_MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}


class _Unfit(Exception):
    """An MLP that cannot be converted. The message is the reason."""


def discover(model: PreTrainedModel, trace: Trace) -> tuple[list[Site], list[Skipped]]:
    """The MLPs to convert, in the order that they run, and what is left alone."""
    finder = _Finder(model, trace)
    found: dict[str, Site | Skipped] = {}
    for step in trace.steps:
        if step.linear and step.name not in found:
            try:
                if site := finder.site_from(step):
                    found[step.name] = site
            except _Unfit as reason:
                found[step.name] = Skipped(path=finder.relative(step.name), reason=str(reason))
    skipped = [item for item in found.values() if isinstance(item, Skipped)]
    skipped += finder.unseen()
    return [item for item in found.values() if isinstance(item, Site)], skipped


def _shared_parts(*paths: str) -> list[str]:
    """The parts of the path of the innermost module that holds all of these."""
    levels = zip(*(path.split(".")[:-1] for path in paths), strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


def _downstream(first: Step) -> tuple[list[Step], list[Step]]:
    """The steps from `first` to the next linears or matrix products, and those ends."""
    between: dict[Step, None] = {}
    ends: dict[Step, None] = {}
    frontier = list(first.users)
    while frontier:
        step = frontier.pop(0)
        if step.linear or step.name in _MATRIX_PRODUCTS or "attention" in step.name:
            ends[step] = None
        elif step not in between:
            between[step] = None
            frontier += step.users
    return list(between), list(ends)


def _depends_on_a_linear(step: Step) -> bool:
    seen, frontier = {step}, [step]
    while frontier:
        if (current := frontier.pop()).linear:
            return True
        frontier += set(current.sources) - seen
        seen.update(current.sources)
    return False


def _is_gated(first: Step, between: list[Step]) -> bool:
    """Whether a product joins this linear's output to another's, or to its own other half."""
    inside = {first, *between}
    halved = any(step.name in _SPLITS for step in between)
    return any(
        len(step.sources) == 2
        and (halved or any(s not in inside and _depends_on_a_linear(s) for s in step.sources))
        for step in between
        if step.name in ("mul", "mul_")
    )


class _Finder:
    def __init__(self, model: PreTrainedModel, trace: Trace) -> None:
        self.trace = trace
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        base = next(path for path, module in self.modules.items() if module is model.base_model)
        self.base_prefix = f"{base}." if base else ""
        self.step_index = {step: index for index, step in enumerate(trace.steps)}
        self.owners = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def relative(self, path: str) -> str:
        return path.removeprefix(self.base_prefix)

    def site_from(self, first: Step) -> Site | None:
        """The MLP that starts at this linear. None if it does not start anything like one."""
        hidden, features = weight_of(self.modules[first.name]).shape
        if hidden <= features:
            return None
        between, ends = _downstream(first)
        acting = [step for step in between if not step.transparent]
        if len(ends) != 1 or not any(step.pointwise for step in acting):
            return None
        second = ends[0]
        if not second.linear or second.shape[-1] != features:
            return None

        if _is_gated(first, between):
            raise _Unfit(GATED)
        if mixing := next((step for step in acting if not step.pointwise), None):
            raise _Unfit(f"a step between the linears is not pointwise ({mixing.name})")
        inside = {first, *between}
        if any(s not in inside and _depends_on_a_linear(s) for a in acting for s in a.sources):
            raise _Unfit("another input joins between the linears")
        if second.shape[:-1] != first.shape[:-1] and (
            math.prod(second.shape[:-1]) != math.prod(first.shape[:-1])
        ):
            raise _Unfit("it is reshaped between the linears")

        layer = self._layer_of(first, second, features)
        pair = self.modules[first.name], self.modules[second.name]
        if any(len(self.trace.calls[m]) > 1 or self.owners[id(m.weight)] > 1 for m in pair):
            raise _Unfit("its weights are used in more than one place")
        activation = self._activation_slot(first, acting)
        bias, down_bias = (bias_of(module) is not None for module in pair)
        width = matched_width(features, hidden, bias, down_bias)
        return Site(
            layer=self.relative(layer),
            first=self.relative(first.name),
            activation=self.relative(activation),
            second=self.relative(second.name),
            activation_name=type(self.modules[activation]).__name__,
            features=features,
            hidden=hidden,
            bias=bias,
            down_bias=down_bias,
            exact_width=exact_width(features, hidden, bias),
            width=width,
            parameters_before=parameter_count(features, hidden, bias, down_bias, gated=False),
            parameters_after=parameter_count(features, width, bias, down_bias, gated=True),
        )

    def _numbered_ancestors(self, *paths: str) -> list[str]:
        """The members of a module list that hold all of `paths`, outermost first."""
        parts = _shared_parts(*paths)
        ancestors = (".".join(parts[: end + 1]) for end, part in enumerate(parts) if part.isdigit())
        return [path for path in ancestors if path.startswith(self.base_prefix)]

    def _layer_of(self, first: Step, second: Step, features: int) -> str:
        ancestors = self._numbered_ancestors(first.name, second.name)
        ancestors = [path for path in ancestors if self.modules[path] in self.trace.calls]
        if not ancestors:
            raise _Unfit("it is outside the repeated layers")

        def is_repeated(path: str) -> bool:
            return len(set(map(type, self.modules[path.rpartition(".")[0]].children()))) == 1

        def input_shape(path: str) -> tuple[int, ...]:
            return self.trace.calls[self.modules[path]][0].input_shape

        layer = next(filter(is_repeated, reversed(ancestors)), ancestors[0])
        stream = input_shape(layer)
        channels_first = stream[1:2] if len(stream) == 4 else ()
        if features not in (*stream[-1:], *channels_first):
            raise _Unfit("it is not at the width of the residual stream")
        if len(first.shape) == 2 and first.shape[0] != math.prod(input_shape(ancestors[0])[:-1]):
            raise _Unfit("it is a routed expert, which sees only some of the tokens")
        return layer

    def _activation_slot(self, first: Step, acting: list[Step]) -> str:
        """The path of the module that does all that happens between the linears, and no more."""
        indices = [self.step_index[step] for step in acting]
        holders = {
            module
            for module, calls in self.trace.calls.items()
            for call in calls
            if min(indices) in call.steps
            and max(indices) in call.steps
            and not any(self.trace.steps[index].linear for index in call.steps)
        }
        # One activation object may sit in every layer: take the slot next to this linear.
        slots = [path for path, module in self.modules.items() if module in holders]
        if not slots:
            raise _Unfit("its activation is a plain function, with no module to replace")
        slot = max(slots, key=lambda path: len(_shared_parts(path, first.name)))
        module = self.modules[slot]
        if len(self.trace.calls[module]) > sum(self.modules[path] is module for path in slots):
            raise _Unfit("its activation module also serves another part of the model")
        return slot

    def unseen(self) -> Iterator[Skipped]:
        """What the trace cannot vouch for: linears that never ran or are custom, and experts."""
        for path, module in self.modules.items():
            if is_linear(module) and module not in self.trace.calls:
                yield Skipped(path=self.relative(path), reason=NEVER_RAN)
            elif isinstance(module, nn.Linear) and not is_linear(module):
                reason = f"it is a {type(module).__name__}, which may be more than a linear layer"
                yield Skipped(path=self.relative(path), reason=reason)
            elif type(module).__name__.endswith("Experts") and list(module.parameters(False)):
                reason = "its experts are stored as one tensor, not as linear layers"
                yield Skipped(path=self.relative(path), reason=reason)
