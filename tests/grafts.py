"""A converted model without the fitting: every weight is random, so a fold can miss none."""

import tiny
import torch
import transformers

from ffn_surgery.commands.inspect import planned
from ffn_surgery.config import InspectOptions
from ffn_surgery.exporting.output import Output
from ffn_surgery.exporting.save import save
from ffn_surgery.modeling_swiglu import graft
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.report.schema import Origin, Report, Stage
from ffn_surgery.runtime.precision import Dtypes


@torch.no_grad()
def grafted(model, folder, widths=None, dtype=torch.float32, tokenizer=None, **options):
    """Write it to `folder`, and return it as that loads, in float32."""
    model.save_pretrained(source := folder.with_name(f"{folder.name} source"))
    (tokenizer or tiny.tokenizer()).save_pretrained(source)
    loader = Loader(Source.locate(str(source), None, False))
    plan, _ = planned(loader, InspectOptions(model=source, format="custom", **options))
    plan, model = plan.with_widths(widths) if widths else plan, loader.model(torch.device("cpu"))
    torch.manual_seed(0)
    for site in plan.sites:
        graft(model, site.spec())
    for weight in model.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    origin = Origin(name=None, revision=None, weights_sha256="0", **loader.for_the_card)
    report = Report(origin=origin, plan=plan, stages=(Stage(command="convert", seconds=0),))
    with (output := Output(folder)).claimed():
        save(model, loader, report, Dtypes(dtype), output)
        output.publish(None)
    auto = getattr(transformers, origin.auto_class)
    return auto.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
