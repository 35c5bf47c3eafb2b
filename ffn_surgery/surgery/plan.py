"""Make the plan from a model without weights, and rehearse it there."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from transformers import PreTrainedModel

from ffn_surgery.errors import REPORT_IT, SurgeryError, explained
from ffn_surgery.modeling_swiglu import FROM_THE_TOP, graft, new_block
from ffn_surgery.models.patching import sharing_weights
from ffn_surgery.models.probe import Probe, noise_from_linears
from ffn_surgery.surgery.discover import GATED, discover
from ffn_surgery.surgery.site import Plan, Site, Skipped
from ffn_surgery.surgery.trace import trace, with_functions_as_modules
from ffn_surgery.surgery.verify import check_grafts
from ffn_surgery.surgery.width import chosen_width

LEFT_OUT = "left out by --include or --exclude"


def make_plan(
    model: PreTrainedModel,
    probe: Probe,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    width: float | None = None,
    gate: str = "swiglu",
) -> Plan:
    """`model` may be a skeleton: no linear's weights are read. It is left unchanged."""
    architecture = type(model).__name__
    traced = with_functions_as_modules(model)
    with explained(f"Cannot trace {architecture}", REPORT_IT), noise_from_linears(traced):
        sites, skipped = discover(traced, trace(traced, probe.inputs))
    sites, left_out = _chosen(sites, include, exclude, model.base_model_prefix)
    sites = [_shaped(site, width, gate) for site in sites]

    rehearsal = sharing_weights(model)
    for site in sites:
        graft(rehearsal, site.spec(), new_block(site.spec(), device="meta"))
    with (
        explained(f"{architecture} does not run with SwiGLU blocks", REPORT_IT),
        noise_from_linears(rehearsal),
    ):
        check_grafts(rehearsal, probe.inputs, sites)

    before = model.num_parameters()
    return Plan(
        architecture=architecture,
        parameters_before=before,
        parameters_after=before + sum(s.parameters_after - s.parameters_before for s in sites),
        sites=tuple(sites),
        skipped=(*left_out, *skipped),
    )


def _shaped(site: Site, width: float | None, gate: str) -> Site:
    site = site.model_copy(update={"gate": gate})
    if width is None:
        return site
    if width > site.hidden or (width > 1 and width % 1):
        raise SurgeryError(
            f"--width is {width:g}, and {site.first} has {site.hidden} units.",
            f"Give a whole number of units up to {site.hidden}, or a share of them such as 0.5.",
        )
    exact = width if width > 1 else width * site.hidden
    units = int(exact) if width >= 1 else min(site.hidden, chosen_width(exact))
    return site.with_width(units).model_copy(update={"exact_width": exact})


def require_sites(plan: Plan) -> None:
    if plan.sites:
        return
    if any(item.reason == LEFT_OUT for item in plan.skipped):
        raise SurgeryError("--include and --exclude leave no MLP to convert.", "Exclude less.")
    if any(item.reason == GATED for item in plan.skipped):
        raise SurgeryError(
            f"This {plan.architecture} is already gated, so there is nothing to convert.",
            "Use it as it is, or give a model with plain GELU or ReLU MLPs.",
        )
    example = "".join(f" {item.path}: {item.reason}." for item in plan.skipped[:1])
    raise SurgeryError(
        f"This {plan.architecture} has no MLP that can be converted.{example}",
        "Give a model with plain GELU or ReLU MLPs; `inspect` lists all that was skipped.",
    )


def least_tokens(plan: Plan) -> int:
    """With fewer rows than units, the data cannot say which units are redundant."""
    return max(1000, *(site.hidden for site in plan.sites))


def _chosen(
    sites: Sequence[Site], include: Sequence[str], exclude: Sequence[str], base_prefix: str
) -> tuple[list[Site], list[Skipped]]:
    """A pattern matches whole parts of a path, so `layer.1` does not match `layer.10`."""

    def matching(patterns: Sequence[str]) -> set[Site]:
        found: set[Site] = set()
        for pattern in patterns:
            glob = f"*.{pattern.strip('./')}.*"
            paths = {site: f".{base_prefix}.{site.first.lstrip(FROM_THE_TOP)}." for site in sites}
            matches = {site for site in sites if fnmatchcase(paths[site], glob)}
            if sites and not matches:
                raise SurgeryError(
                    f"The pattern `{pattern}` matches no MLP.",
                    f"Use parts of the paths that `inspect` prints, such as {sites[0].layer}.",
                )
            found |= matches
        return found

    kept = (matching(include) if include else set(sites)) - matching(exclude)
    left_out = [Skipped(path=site.first, reason=LEFT_OUT) for site in sites if site not in kept]
    return [site for site in sites if site in kept], left_out
