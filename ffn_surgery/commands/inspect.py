"""`inspect`: the plan and its cost, from the config alone."""

from ffn_surgery.checkpoint.load import Loader
from ffn_surgery.checkpoint.source import Source
from ffn_surgery.config import InspectOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.precision import choose_device
from ffn_surgery.progress import log
from ffn_surgery.surgery.site import Inspection


def run(options: InspectOptions) -> Inspection:
    loader = Loader(Source.locate(options.model, options.revision, options.trust_remote_code))
    plan, options = loader.plan(options), loader.budgeted(options)
    try:
        device = choose_device(options.device)
    except SurgeryError:
        # A config file may be meant for another machine.
        log(f"There is no device `{options.device}` here, so the estimate is for the CPU.")
        device = choose_device("cpu")
    return Inspection(**dict(plan), estimate=loader.estimate(plan, options, device))
