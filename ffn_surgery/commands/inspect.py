"""`inspect`: the plan and its cost, from the config alone."""

from ffn_surgery.config import InspectOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.targets import TARGETS, for_target
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.runtime.device import choose_device
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.estimate import estimate
from ffn_surgery.surgery.plan import make_plan
from ffn_surgery.surgery.site import CUSTOM, Inspection, Plan
from ffn_surgery.surgery.width import rounded_up
from ffn_surgery.tasks.choose import task_class
from ffn_surgery.tasks.task import Subject

# Of Q8_0, of AWQ's and GPTQ's usual groups, and of K-quants.
_QUANTISED_BLOCKS = 32, 128, 256


def run(options: InspectOptions) -> Inspection:
    loader = Loader(Source.locate(options.model, options.revision, options.trust_remote_code))
    plan, options = planned(loader, options)
    if options.allocate:
        log("--allocate will share these widths out anew, once it has measured the layers.")
    try:
        device = choose_device(options.device)
    except SurgeryError:
        # A config file may be meant for another machine.
        log(f"There is no device `{options.device}` here, so the estimate is for the CPU.")
        device = choose_device("cpu")
    cost, widths = estimate(plan, loader, options, device), _quantisable_widths(plan, loader)
    return Inspection(**dict(plan), estimate=cost, quantisable_widths=widths)


def _quantisable_widths(plan: Plan, loader: Loader) -> dict[int, tuple[int, ...]]:
    if not plan.sites or not TARGETS[plan.format].has_any_width:
        return {}
    site, spare = plan.sites[0], TARGETS[plan.format].spare_units(loader.config)
    found: dict[int, tuple[int, ...]] = {}
    for size in _QUANTISED_BLOCKS:
        above = rounded_up(site.width + spare, size) - spare
        nearest = tuple(width for width in (above - size, above) if 0 < width <= site.hidden)
        found |= {size: nearest} if nearest and above != site.width else {}
    return found


def planned[Given: InspectOptions](loader: Loader, options: Given) -> tuple[Plan, Given]:
    """The plan, and the options with the budget that suits the model."""
    is_limited = bool(getattr(options, "limited", ()))
    uneven = "A limit" if is_limited else "--allocate" if options.allocate else None
    if uneven and options.format not in ("auto", CUSTOM):
        raise SurgeryError(
            f"{uneven} gives each block a width of its own, and --format {options.format} has "
            "one for all.",
            "Leave out one of the two.",
        )
    if is_limited and (options.width or options.allocate):
        raise SurgeryError(
            "A limit chooses the widths, and so does --width or --allocate.",
            "Leave out one of the two. To check a limit on given widths, give it to `evaluate`.",
        )
    choices = options.include, options.exclude, options.width, options.gate
    plan = make_plan(loader.skeleton, loader.probe, *choices)
    plan = plan.model_copy(update={"task": task_class(Subject.of(loader)).name})
    # An encoder and a decoder of text share the tokens, and each needs the default.
    two_stacks = loader.config.is_encoder_decoder and "input_ids" in loader.probe.inputs
    if two_stacks and "tokens" not in options.model_fields_set:
        options = options.model_copy(update={"tokens": 2 * options.tokens})
    return for_target(plan, loader, CUSTOM if uneven else options.format), options
