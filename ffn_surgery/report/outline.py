"""What the model card and the HTML report say, in order. Every part of it is plain text."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from ffn_surgery.report import doubts, repeat, tables
from ffn_surgery.report.chart import Chart
from ffn_surgery.report.metrics import METRICS
from ffn_surgery.report.schema import Provenance, Report, Stage
from ffn_surgery.report.tables import Table, Verbatim
from ffn_surgery.report.verdict import WARNING, verdict_on
from ffn_surgery.surgery.site import CUSTOM
from ffn_surgery.tasks.embedding import Embedding

_GATES = {
    "swiglu": ("SwiGLU", "silu(gate(x))"),
    "geglu": ("GEGLU", "gelu(gate(x))"),
    "reglu": ("ReGLU", "relu(gate(x))"),
    "glu": ("GLU", "sigmoid(gate(x))"),
    "bilinear": ("bilinear", "gate(x)"),
}

_RUNTIME_FILES = {
    "gguf": "model.gguf is the same model, for llama.cpp.",
    "ctranslate2": "The folder ctranslate2 holds the same model, for that runtime.",
}


class Heading(NamedTuple):
    text: str


class Code(NamedTuple):
    language: str
    text: str


type Part = str | Heading | Code | Table | Chart


def title(report: Report) -> str:
    name = report.origin.name or report.plan.architecture
    if report.is_control:
        return f"{name}, trained further as a control"
    return f"{name} with {_GATES[report.plan.sites[0].gate][0]} blocks"


def is_sentence_model(report: Report) -> bool:
    return report.plan.task == Embedding.name


def outline(report: Report) -> list[Part]:
    surgery = () if report.is_control else (_replaced, _blocks)
    sections = (
        _warning,
        _summary,
        _results,
        _samples,
        _curves,
        *surgery,
        _loading,
        _repeating,
        _licence,
    )
    return [part for section in sections for part in section(report)]


def _warning(report: Report) -> Iterator[Part]:
    if (verdict := verdict_on(report)) and verdict.is_damaged:
        yield WARNING


def _summary(report: Report) -> Iterator[Part]:
    plan, original = report.plan, report.origin.name or f"a {report.plan.architecture}"
    if report.is_control:
        yield (
            f"This is {original} with its own MLPs, trained on the same tokens and labels as a "
            "converted model. It shows how much of that model's gain came from training alone."
        )
        return
    gate, formula = _GATES[plan.sites[0].gate]
    yield (
        f"This is {original}, a model for {plan.task}, with {len(plan.sites)} of its MLPs replaced "
        f"by {gate} blocks that were distilled from them: {tables.parameters_line(plan)}."
    )
    yield Code("text", f"y = down({formula} * up(x))")
    yield (
        "The aim is to stay close to the original, not to beat it. A gain is evidence for the new "
        "blocks only beside a control that was trained on the same tokens."
    )


def _results(report: Report) -> Iterator[Part]:
    yield Heading("Results")
    yield from doubts.of_weights(report)
    if result := report.evaluation:
        yield from doubts.of_evaluation(report.checked(result))
    if (stage := report.last_fit) in report.lineage and stage.after:
        yield from doubts.of_held_out(stage, report)
    yield from verdict.lines() if (verdict := verdict_on(report)) else ()
    if result:
        yield from (tables.evaluation_line(result), tables.evaluation_table(result))
        yield from (*tables.evaluation_notes(result), *tables.missed_lines(result))
        yield from tables.breadth_parts(result, result.metrics)
    if stage not in report.lineage:
        return
    if stage.after:
        yield from (tables.held_out_line(stage), tables.held_out_table(stage))
        yield from (*tables.missed_lines(stage), *tables.breadth_lines(stage))
        yield (
            "Held-out rows are like those that the model was fitted on, so expect a greater "
            "distance from the original on other data."
        )
        yield from () if result else tables.breadth_parts(stage, stage.after)
    else:
        yield "These weights are from a step of recovery at which the model was not measured."


def _samples(report: Report) -> Iterator[Part]:
    if report.last_fit in report.lineage and (samples := report.last_fit.samples):
        yield Heading("Sample outputs")
        rows = [
            (str(number), *map(Verbatim, (each.input, each.original, each.converted)))
            for number, each in enumerate(samples, 1)
        ]
        yield Table(("", "input", "original", "this model"), rows, 4)


def _curves(report: Report) -> Iterator[Part]:
    stages = [stage for stage in report.lineage if len(stage.curve) > 1]
    if stages:
        yield Heading("Recovery")
    for stage in stages:
        yield f"The held-out loss over {stage.tokens:,} tokens of training:"
        for name in stage.curve[0].model_extra or ():
            label, style = METRICS[name]
            points = [(point.tokens, float(getattr(point, name))) for point in stage.curve]
            table = Table(("tokens", label), [(f"{x:,}", f"{y:{style}}") for x, y in points], 0)
            yield Chart(label, points, table) if all(math.isfinite(y) for _, y in points) else table
        if stage.before.items() <= stage.after.items():
            yield "No point was better than the start, so the weights were left as they were."


def _replaced(report: Report) -> Iterator[Part]:
    yield Heading("What was replaced")
    if report.stages[0].options.get("width") is None:
        yield "The exact width is the one at which a block has as many parameters as its MLP had."
    if any(stage.options.get(name) for stage in report.stages[1:] for name in ("format", "pad_to")):
        yield "A width may include units that were added in exporting, which change no output."
    yield tables.sites_table(report.plan)
    yield from tables.skipped_lines(report.plan)


def _blocks(report: Report) -> Iterator[Part]:
    if report.stages[0] not in report.lineage or not report.stages[0].blocks:
        return
    yield Heading("Each block's error and gating")
    yield (
        "The error is a block's squared error as a share of its targets' variance, before any "
        "recovery. The rise is with up(x) frozen at its mean: near zero, the block hardly uses its "
        "gating. A layer's effect is how far the model's output moves if it alone is converted."
    )
    yield tables.blocks_table(report.stages[0].blocks)
    yield from tables.allocation_lines(report.stages[0])


def _loading(report: Report) -> Iterator[Part]:
    yield Heading("Loading it")
    has_code = report.plan.format == CUSTOM
    if report.is_control:
        has_code = report.last_fit.options["trust_remote_code"]
    arguments = "FOLDER_OR_HUB_NAME" + ", trust_remote_code=True" * has_code
    library, name, call = "transformers", report.origin.auto_class, ".from_pretrained"
    if is_sentence_model(report):
        library, name, call = "sentence_transformers", "SentenceTransformer", ""
    yield Code("python", f"from {library} import {name}\n\nmodel = {name}{call}({arguments})")
    if runtime := _RUNTIME_FILES.get(report.stages[-1].options.get("format", "")):
        yield runtime
    if has_code:
        yield "The code that it runs is in this folder. It does not need ffn_surgery."


def _repeating(report: Report) -> Iterator[Part]:
    yield Heading("Repeating it")
    yield Code("bash", "\n".join(repeat.commands(report)))
    steps: list[tuple[str, Provenance]] = []
    for stage in report.stages:
        steps += [("evaluate", stage.evaluation)] if stage.evaluation else []
        steps.append((stage.command, stage))
    rows = [(name, _data(step), _versions(step), _time(step)) for name, step in steps]
    yield Table(("step", "data", "versions", "time"), rows, 3)
    yield "Names in capitals stand for local paths and text, which are not published."
    yield "The original's weights have this SHA-256, as report.json defines it:"
    yield Code("text", report.origin.weights_sha256)


def _data(step: Provenance) -> str:
    if not step.data:
        return ""
    whole = f", drawn from {step.fingerprint}" if step.fingerprint else ""
    return ". ".join([f"{step.tokens:,} tokens from {step.data}{whole}", *tables.rows_lines(step)])


def _versions(step: Provenance) -> str:
    return ", ".join(f"{name} {version}" for name, version in step.versions.items())


def _time(step: Provenance) -> str:
    if not isinstance(step, Stage) or step.command == "export":
        return ""
    return str(timedelta(seconds=round(step.seconds)))


def _licence(report: Report) -> Iterator[Part]:
    yield Heading("Licence")
    card = report.origin.card
    if named := card.get("license_name") or card.get("license"):
        names = named if isinstance(named, str) else ", ".join(named)
        yield f"This model has the original's licence: {names}."
    else:
        yield "The original's terms apply, and no licence was found in its card. Check them first."
