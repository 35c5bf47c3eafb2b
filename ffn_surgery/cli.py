"""Arguments in, tables out."""

# From Python 3.15, --help and a bad option do without these.
__lazy_modules__ = ["ffn_surgery.runtime.memory", "ffn_surgery.runtime.progress"]

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from ffn_surgery.api import execute
from ffn_surgery.config import COMMANDS, Options
from ffn_surgery.errors import Stopped, SurgeryError
from ffn_surgery.runtime.memory import reuse_freed_memory
from ffn_surgery.runtime.progress import is_main_process, log
from ffn_surgery.version import __version__

_POSITIONAL_ORDER = "model", "converted", "out"
_LIMIT_MISSED, _STOPPED, _INTERRUPTED = 3, 75, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command, as_json = arguments.pop("command"), arguments.pop("json")
    try:
        options = COMMANDS[command].resolve(**arguments)
        reuse_freed_memory()
        _quieten_libraries()
        result = execute(command, options)
    except Stopped as stop:
        log(str(stop))
        return _STOPPED
    except (SurgeryError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    if is_main_process():
        _print(result, options, as_json)
    return _LIMIT_MISSED if getattr(result, "missed", None) else 0


def _quieten_libraries() -> None:
    """Their advice and bars would bury ours. Downloads keep their bars; a user's setting wins."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "critical")
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    if not are_progress_bars_disabled():
        disable_progress_bar()
        enable_progress_bars()


def _print(result: Any, options: Options, as_json: bool) -> None:
    from ffn_surgery.report.advice import closing_lines
    from ffn_surgery.report.terminal import show

    closing = closing_lines(result, options)
    if as_json:
        print(result.model_dump_json(indent=2, ensure_ascii=True))
        log("\n".join(closing))
    else:
        # The probes are in many scripts, which the output's encoding may lack.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        show(result, closing)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ffn-surgery",
        description="Replace the GELU/ReLU MLPs of a Hugging Face model with SwiGLU blocks.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, options in COMMANDS.items():
        about = options.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.add_argument("--config", metavar="FILE", help="YAML options; flags override it")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        _add_options(command, options)
    return parser


def _add_options(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    """Values stay strings here, and None if not given: the options class parses and defaults."""
    fields = options.model_fields
    positionals = [n for n in _POSITIONAL_ORDER if n in fields and options.takes_positionals]
    for name in positionals:
        parser.add_argument(name, metavar=name.upper(), help=fields[name].description)
    for name, field in fields.items():
        if name in options.option_names() - {*positionals}:
            unset = field.is_required() or field.default in (None, "", (), {})
            default = "" if unset else f" (default: {field.default})"
            repeats = name == "data" or isinstance(field.default, tuple | dict)
            action: Any = "append" if repeats else "store"
            parser.add_argument(
                "--" + name.replace("_", "-"),
                action=argparse.BooleanOptionalAction if field.annotation is bool else action,
                help=f"{field.description}{default}",
            )
