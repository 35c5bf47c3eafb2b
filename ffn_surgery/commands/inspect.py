"""`inspect`: the plan, from the config alone."""

from ffn_surgery.checkpoint.load import Loader
from ffn_surgery.checkpoint.source import Source
from ffn_surgery.config import InspectOptions
from ffn_surgery.surgery.site import Plan


def run(options: InspectOptions) -> Plan:
    source = Source.locate(options.model, options.revision, options.trust_remote_code)
    return Loader(source).plan(options)
