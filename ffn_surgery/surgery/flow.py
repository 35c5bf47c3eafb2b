"""Questions about a trace's data flow."""

from ffn_surgery.surgery.trace import Step

_SPLITS = {"split", "split_with_sizes", "slice", "select", "unbind", "chunk"}
_MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_ARITHMETIC = {"add", "add_", "sub", "mul", "mul_", "div", "div_", "neg"}


def downstream(first: Step) -> tuple[list[Step], list[Step]]:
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


def is_joined(first: Step, between: list[Step]) -> bool:
    """Whether something that another linear made comes in on the way."""
    inside = {first, *between}
    return any(_joins(step, inside) for step in between if not step.transparent)


def is_gated(first: Step, between: list[Step]) -> bool:
    """Whether a product joins this linear's output to another's, or to its own other half."""
    inside = {first, *between}
    halved = any(step.name in _SPLITS for step in between)
    products = (step for step in between if step.name in ("mul", "mul_") and len(step.sources) == 2)
    return any(halved or _joins(step, inside) for step in products)


def is_nonlinear(between: list[Step]) -> bool:
    return any(
        step.pointwise and not step.transparent and step.name not in _ARITHMETIC for step in between
    )
