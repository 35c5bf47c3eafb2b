"""The commands that would make a model again. What is private stands in them as a capital name."""

import shlex
from collections.abc import Iterator
from typing import Any

from ffn_surgery.config import COMMANDS, SOURCES
from ffn_surgery.data_sources import as_argument
from ffn_surgery.report.schema import Provenance, Report, Stage

_FOLDERS = {"convert": "converted", "recover": "recovered", "export": "exported"}
# These say nothing of the result, or belong to one machine.
_LEFT_OUT = {"revision", "device", "tracker", "public", SOURCES}
_EVALUATION = "evaluation.json"


def commands(report: Report) -> list[str]:
    lines, source = [], report.origin.name or "ORIGINAL"
    for index, stage in enumerate(report.stages):
        repeats = sum(each.command == stage.command for each in report.stages[:index])
        out = _FOLDERS[stage.command] + (f"-{repeats + 1}" if repeats else "")
        words = [*_launcher(stage), stage.command, source, out, *_flags(stage.command, stage)]
        if not index and report.origin.revision:
            words += ["--revision", report.origin.revision]
        if stage.evaluation:
            flags = _flags("evaluate", report.checked(stage.evaluation))
            evaluate = shlex.join(["python", "-m", "ffn_surgery", "evaluate", source, *flags])
            lines.append(f"{evaluate} --json > {_EVALUATION}")
            words += ["--evaluation", _EVALUATION]
        lines.append(shlex.join(words))
        source = out
    return lines


def data_name(step: Provenance, name: str | None = None) -> str | None:
    """What stands for its data, or one source, in a command. None if the original wrote it."""
    name = name or (step.sources[0] if step.sources else step).data
    if not name or " " not in name:
        return name
    if not name.startswith("local "):
        return None
    return "TRAIN" if isinstance(step, Stage) or step.fitted_share == 1 else "TEST"


def _launcher(stage: Stage) -> list[str]:
    training = stage.training
    bfloat16 = training is not None and training.precision == "bfloat16"
    if stage.processes == 1 and not bfloat16:
        return ["python", "-m", "ffn_surgery"]
    words = ["accelerate", "launch"]
    if stage.processes > 1:
        layout = "fsdp2" if training and training.layout == "FSDP2" else "ddp"
        words += ["--config_file", f"configs/accelerate/{layout}.yaml"]
    words += ["--num_processes", str(stage.processes)]
    return [*words, "--mixed_precision", "bf16" if bfloat16 else "no", "-m", "ffn_surgery"]


def _flags(command: str, step: Provenance) -> Iterator[str]:
    names = [data_name(step, each.data) or "" for each in step.sources]
    names = [f"{each}{n}" if each in ("TRAIN", "TEST") else each for n, each in enumerate(names, 1)]
    data = [*map(as_argument, names, step.options.get(SOURCES, ()))] or data_name(step)
    options = {"data": data, "prefix": "PREFIX" if step.prefixed else None} | step.options
    # Without data, `evaluate` has a smaller budget than its option says.
    options |= {"tokens": step.tokens} if command == "evaluate" and not data else {}
    return flags_of(command, {k: v for k, v in options.items() if k not in _LEFT_OUT})


def flags_of(command: str, options: dict[str, Any]) -> Iterator[str]:
    fields = COMMANDS[command].model_fields
    for name, value in options.items():
        # The default of --tokens depends on the model.
        is_default = name in fields and value == fields[name].default and name != "tokens"
        if is_default or value is None:
            continue
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            value = [f"{metric}={limit}" for metric, limit in value.items()]
        for each in value if isinstance(value, list | tuple) else [value]:
            if each is True:
                yield flag
            else:
                yield from (f"{flag}={each}",) if str(each).startswith("-") else (flag, str(each))
