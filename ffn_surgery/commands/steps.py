"""The steps of `run`: where each keeps its result, and whether that result still stands."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ffn_surgery.checkpoint.output import Output, locked
from ffn_surgery.config import RunOptions
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.progress import is_main_process, log

_FORMAT_VERSION = 1
_RESULTS = {"convert": "converted", "recover": "recovered", "evaluate": "evaluation.json"}
# None of these changes a finished result.
_MAY_DIFFER = {
    *("converted", "out", "evaluation", "trust_remote_code", "device", "memory"),
    *("activation_checkpointing", "compile", "checkpoint_minutes", "keep_checkpoints", "tracker"),
}


class Steps:
    """Making one refuses a config that the finished steps do not match."""

    def __init__(self, run: RunOptions) -> None:
        self._output = Output(Path(run.out).resolve())
        converted, recovered, evaluation, out = (str(self.result(name)) for name in run.steps)
        training = [
            (run.steps[name].data, run.steps[name].split) for name in ("convert", "recover")
        ]
        data, split = run.steps["evaluate"].data, run.steps["evaluate"].split
        is_a_test = data is None or (data, split) not in training
        places: dict[str, dict[str, Any]] = {
            "convert": {"out": converted},
            "recover": {"converted": converted, "out": recovered, "revision": None},
            "evaluate": {"converted": recovered, "revision": None},
            "export": {"converted": recovered, "out": out, "revision": None}
            | {"evaluation": evaluation if is_a_test else None},
        }
        self.options: dict[str, Any] = {
            name: options.model_copy(update=places[name]) for name, options in run.steps.items()
        }
        self._require_same_options()

    @contextmanager
    def held(self) -> Iterator[None]:
        with (
            locked(self._output.steps, self._output.folder) if is_main_process() else nullcontext()
        ):
            # Another run may have finished a step meanwhile.
            self._require_same_options()
            yield

    def result(self, command: str) -> Path:
        return (
            self._output.steps / _RESULTS[command] if command in _RESULTS else self._output.folder
        )

    def is_finished(self, command: str) -> bool:
        result = self.result(command)
        is_whole = result.is_file() or (result / "config.json").is_file()
        return is_whole and self._stamp(command).is_file()

    def take(self, command: str, work: Callable[[Any], object]) -> None:
        """Do the step, unless it is done. An evaluation is cheap, so a stale one is redone."""
        if self.is_finished("export") or (self.is_finished(command) and not self._changes(command)):
            log(f"`{command}` is finished already.")
            return
        log(f"Running `{command}`")
        if is_main_process():
            if command != "export":
                self.result("evaluate").unlink(missing_ok=True)
            self._write_stamp(command)
        work(self.options[command])

    def _require_same_options(self) -> None:
        exported = self.is_finished("export")
        if self.is_finished("recover") and not (exported or self.is_finished("convert")):
            raise SurgeryError(
                f"{self.result('recover')} came from a conversion that is gone.",
                "Delete it too, or give another `out`.",
            )
        names = list(self.options)
        for index, command in enumerate(names):
            stands = exported or (self.is_finished(command) and command != "evaluate")
            if stands and (changes := self._changes(command)):
                later = [str(self.result(n)) for n in names[index:] if self.result(n).is_dir()]
                raise SurgeryError(
                    f"`{command}` was finished with other options:{''.join(changes)}",
                    f"Give another `out`, or to redo it, delete {' and '.join(later)}.",
                )

    def _changes(self, command: str) -> list[str]:
        stamp, now = self._stamp(command), self._described(command)
        with explained(f"{stamp} is damaged", "Give another `out`."):
            stored = json.loads(stamp.read_bytes())
            if stored["format_version"] > _FORMAT_VERSION:
                raise SurgeryError(f"{stamp} is in a newer format.", "Upgrade ffn_surgery.")
            # An option that is newer than the stamp is not held against it.
            then = now | stored["options"]
        return [
            f"\n  {name}: {then[name]!r} -> {now[name]!r}"
            for name in now
            if then[name] != now[name]
        ]

    def _described(self, command: str) -> dict[str, Any]:
        described = self.options[command].model_dump(mode="json", exclude=_MAY_DIFFER)
        return described | {
            f"bytes of {name}": _bytes_in(Path(described[name]))
            for name in ("model", "data")
            if described.get(name) and Path(described[name]).exists()
        }

    def _stamp(self, command: str) -> Path:
        return self._output.steps / f"{command}.options.json"

    def _write_stamp(self, command: str) -> None:
        content = {"format_version": _FORMAT_VERSION, "options": self._described(command)}
        self._stamp(command).write_text(json.dumps(content, indent=2), encoding="utf-8")


def _bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
