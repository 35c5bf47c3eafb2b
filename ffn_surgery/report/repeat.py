"""The commands that would make a model again. What is private stands in them as a capital name."""

import shlex
from collections.abc import Iterator

from ffn_surgery.config import COMMANDS
from ffn_surgery.report.schema import Provenance, Report, Stage

_FOLDERS = {"convert": "converted", "recover": "recovered", "export": "exported"}
# These say nothing of the result, or belong to one machine.
_LEFT_OUT = {"revision", "device", "tracker", "public"}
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


def data_name(step: Provenance) -> str | None:
    """What stands for its data in a command. None if the original wrote it."""
    if not step.data or " " not in step.data:
        return step.data
    if not step.data.startswith("local "):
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
    fields = COMMANDS[command].model_fields
    if data := data_name(step):
        yield from ("--data", data)
    if step.prefixed:
        yield from ("--prefix", "PREFIX")
    # Without data, `evaluate` has a smaller budget than its option says.
    budget = {"tokens": step.tokens} if command == "evaluate" and not data else {}
    for name, value in (step.options | budget).items():
        # The default of --tokens depends on the model.
        is_default = name in fields and value == fields[name].default and name != "tokens"
        if name in _LEFT_OUT or is_default or value is None:
            continue
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            value = [f"{metric}={limit}" for metric, limit in value.items()]
        for each in value if isinstance(value, list | tuple) else [value]:
            if each is True:
                yield flag
            else:
                yield from (f"{flag}={each}",) if str(each).startswith("-") else (flag, str(each))
