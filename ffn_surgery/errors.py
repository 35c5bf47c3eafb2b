"""The one exception that users are meant to see."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

REPORT_IT = "This architecture is not supported. Please report it, with the model's name."
_ADVICE = re.compile(r"""pip install (?:-\S+ )*['"]?(\w[\w-]*)|requires the (\S+) library""")


class SurgeryError(Exception):
    """A fault that the user can put right. It names the cause and the cure."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(cause, cure)
        self.cause, self.cure = cause, cure

    def __str__(self) -> str:
        return f"{self.cause}\n{self.cure}"


class Stopped(SurgeryError):
    """A run that was asked to stop, and has saved its work."""


def unknown(kind: str, name: str, known: Iterable[str], otherwise: str) -> SurgeryError:
    """The cure is the closest known name, or `otherwise` if none is close."""
    close = difflib.get_close_matches(name, known, n=1)
    cure = f"Did you mean `{close[0]}`?" if close else otherwise
    return SurgeryError(f"There is no {kind} `{name}`.", cure)


def require_format(version: int, newest: int, name: object) -> None:
    if version > newest:
        raise SurgeryError(f"{name} is in a newer format.", "Upgrade ffn_surgery.")


def read_versioned(path: Path, newest: int, name: object = None) -> dict[str, Any]:
    """A JSON file of ours. An error calls it `name`, or else by its path."""
    stored = json.loads(path.read_bytes())
    require_format(stored["format_version"], newest, name or path)
    return stored


def missing_package(error: BaseException | None, cause: str) -> SurgeryError | None:
    """If Python or transformers says, in this error or in what caused it, what to install."""
    if error is None:
        return None
    if isinstance(error, ModuleNotFoundError) and error.name:
        name = error.name.partition(".")[0]
        cure = f"Run `pip install {name}`, or install the package that has that module."
        return SurgeryError(f"{cause}: the module {error.name} is not installed.", cure)
    if isinstance(error, ImportError) and (advice := _ADVICE.search(str(error))):
        package = (advice[1] or advice[2]).lower()
        return SurgeryError(f"{cause}: it needs {package}.", f"Run `pip install {package}`.")
    return missing_package(error.__cause__, cause)


@contextmanager
def explained(cause: str, cure: str, *let_through: type[Exception]) -> Iterator[None]:
    """Wrap a library call on a user's input, which can fail with any type of exception."""
    try:
        yield
    except Exception as error:
        # Running out of memory is no fault of the input. Importing torch here would be slow.
        if (
            isinstance(error, (SurgeryError, *let_through))
            or type(error).__name__ == "OutOfMemoryError"
        ):
            raise
        if fault := missing_package(error, cause):
            raise fault from error
        summary = " ".join(str(error).split())[:300] or type(error).__name__
        raise SurgeryError(f"{cause}: {summary}", cure) from error


def writing(path: Path | None) -> AbstractContextManager[None]:
    return explained(f"Cannot write to {path}", "Free some space, and run this again.")
