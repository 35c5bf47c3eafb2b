"""The commands as functions. Keywords are the command line's options, with underscores.

Each takes `config=` (a YAML file, which keywords override) and raises SurgeryError on bad input.
Each logs its verdict, and its result's `missed` lists any limits that it did not meet.
torch is imported only once the options have been checked.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ffn_surgery.config import COMMANDS, Options
from ffn_surgery.config_file import PathLike
from ffn_surgery.errors import SurgeryError, missing_package

if TYPE_CHECKING:
    from ffn_surgery.report.schema import Evaluation, Report
    from ffn_surgery.surgery.site import Inspection


def execute(command: str, options: Options) -> Any:
    import torch

    try:
        return import_module(f"ffn_surgery.commands.{command}").run(options)
    except ImportError as error:
        if fault := missing_package(error, f"`{command}` cannot go on"):
            raise fault from error
        raise
    except (MemoryError, RuntimeError) as error:
        # Only the GPU's allocator has an exception class of its own.
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not exhausted and "can't allocate memory" not in str(error):
            raise
        raise SurgeryError(
            f"`{command}` ran out of memory.",
            "Lower --batch-tokens, --max-length or (for `convert`) --memory. For `recover`, give "
            "--activation-checkpointing, or shard the models with FSDP2.",
        ) from error


def _call(command: str, **given: Any) -> Any:
    result = execute(command, options := COMMANDS[command].resolve(**given))
    if result is not None:
        from ffn_surgery.report.advice import closing_lines
        from ffn_surgery.runtime.progress import log

        log("\n".join(closing_lines(result, options)))
    return result


def inspect(model: PathLike, **options: Any) -> Inspection:
    """The plan for a model: each MLP, its new width, what is skipped, and the cost."""
    return _call("inspect", model=model, **options)


def convert(model: PathLike, out: PathLike, **options: Any) -> Report:
    """Replace each MLP with a SwiGLU block distilled from it, and write the model to `out`."""
    return _call("convert", model=model, out=out, **options)


def recover(converted: PathLike, out: PathLike, **options: Any) -> Report:
    """Distil the original into a converted model end to end, and write the best to `out`.

    The same call resumes a run that was stopped or killed.
    """
    return _call("recover", converted=converted, out=out, **options)


def evaluate(converted: PathLike, **options: Any) -> Evaluation:
    """Compare a converted model with its original."""
    return _call("evaluate", converted=converted, **options)


def export(converted: PathLike, out: PathLike, **options: Any) -> Report:
    """Write a converted model to `out`, in another `dtype` or `max_shard_size`."""
    return _call("export", converted=converted, out=out, **options)


def run(config: PathLike | None = None, **options: Any) -> Report | Evaluation:
    """Convert, recover, evaluate and export, skipping what is finished.

    If a step misses a limit, nothing is exported and that step's result is returned.
    """
    return _call("run", config=config, **options)
