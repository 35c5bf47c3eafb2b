"""`inspect`: the plan and its cost, from the config alone."""

from ffn_surgery.config import InspectOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.targets import for_target
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.runtime.device import choose_device
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.estimate import estimate
from ffn_surgery.surgery.plan import make_plan
from ffn_surgery.surgery.site import CUSTOM, Inspection, Plan
from ffn_surgery.tasks.choose import task_class
from ffn_surgery.tasks.task import Subject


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
    return Inspection(**dict(plan), estimate=estimate(plan, loader, options, device))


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
