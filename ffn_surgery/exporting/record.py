"""What is known of a converted model: from report.json, or else from the shorter copy in its
config, which `save_pretrained` carries along. Its plan describes the model as it now is.
"""

import json
from typing import Any

from ffn_surgery.errors import SurgeryError, require_format
from ffn_surgery.exporting.targets import TARGETS
from ffn_surgery.exporting.targets.native import Native
from ffn_surgery.modeling_swiglu import module_at
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.report.schema import FORMAT_VERSION, REPORT_NAME, Origin, Report, Stage
from ffn_surgery.surgery.plan import LEFT_OUT, make_plan
from ffn_surgery.surgery.site import Plan, Skipped
from ffn_surgery.tasks.choose import task_class
from ffn_surgery.tasks.task import Subject

# In place of a hash that was not recorded.
UNKNOWN = "unknown"
_BULKY = {"recipe", "samples", "differences", "blocks", "curve", "before", "evaluation"}


def for_the_config(report: Report) -> dict[str, Any]:
    """The blocks of the custom format are listed there already."""
    left_out: dict[str, Any] = {"stages": {"__all__": _BULKY}}
    left_out |= {"plan": {"sites"}} if TARGETS[report.plan.format].has_code else {}
    stored = json.loads(report.model_dump_json(exclude=left_out))
    stored["plan"].setdefault("sites", [])
    return stored


def read(source: Source) -> Report:
    if stored := source.read_json(REPORT_NAME) or source.config["swiglu"].get("record"):
        require_format(stored["format_version"], FORMAT_VERSION, source.name)
        return Report.model_validate(stored)
    if not source.is_grafted:
        raise SurgeryError(
            f"{source.name} was converted before release 0.11.0, and has no {REPORT_NAME}.",
            "Copy that file from the folder that `convert` wrote.",
        )
    return Report(
        origin=Origin(name=None, revision=None, weights_sha256=UNKNOWN),
        plan=Plan(architecture="", parameters_before=0, parameters_after=0, sites=(), skipped=()),
        stages=(Stage(command="convert", run_id=None, seconds=0, weights_sha256=UNKNOWN),),
    )


def brought_up_to_date(report: Report, loader: Loader) -> Report:
    """It may have another head, more words or other layers since."""
    plan = (_of_grafted if loader.source.is_grafted else _of_native)(report.plan, loader)
    if plan is report.plan:
        return report
    task, card = task_class(Subject.of(loader)).name, dict(report.origin.card)
    if task != report.plan.task:
        card.pop("pipeline_tag", None)
    origin = report.origin.model_copy(update={"auto_class": loader.classes.autos[0], "card": card})
    return report.model_copy(
        update={"origin": origin, "plan": plan.model_copy(update={"task": task})}
    )


def _of_grafted(plan: Plan, loader: Loader) -> Plan:
    model = loader.skeleton
    paths = {spec["first"] for spec in model.swiglu_blocks}
    then = plan.architecture, plan.parameters_after, {site.first for site in plan.sites}
    if then == (type(model).__name__, model.num_parameters(), paths) or (plan.sites and not paths):
        return plan
    ungrafted, sites, plain = loader.ungrafted_skeleton, [], []
    # One module has several paths: from the base model, and from the top.
    blocks = {module_at(ungrafted, spec["first"]): spec for spec in model.swiglu_blocks}
    whole = make_plan(ungrafted, loader.probe)
    for site in whole.sites:
        if spec := blocks.get(module_at(ungrafted, site.first)):
            gate = {"gate": spec.get("gate", "swiglu")}
            sites.append(site.with_width(spec["width"]).model_copy(update=gate))
        else:
            plain.append(Skipped(path=site.first, reason=LEFT_OUT))
    if not sites or len(sites) < len(blocks):
        raise SurgeryError(
            f"The config of {loader.source.name} does not list this model's blocks.",
            "Copy the folder again.",
        )
    now = {"sites": tuple(sites), "skipped": (*plain, *whole.skipped)}
    return whole.model_copy(update=now | {"parameters_after": model.num_parameters()})


def _of_native(plan: Plan, loader: Loader) -> Plan:
    model, target = loader.skeleton, TARGETS[plan.format]
    if not (change := model.num_parameters() - plan.parameters_after):
        return plan
    assert isinstance(target, Native)
    blocks = sum(name.endswith(f".{target.names[2]}") for name, _ in model.named_modules())
    now = {
        "parameters_before": plan.parameters_before + change,
        "sites": plan.sites[: blocks or None],
    }
    now |= {"parameters_after": model.num_parameters(), "architecture": type(model).__name__}
    return plan.model_copy(update=now)
