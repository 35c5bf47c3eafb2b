"""The steps of `run`: where each keeps its result, and whether that result still stands."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ffn_surgery.config import SOURCES, RunOptions
from ffn_surgery.data.sources import may_share_rows
from ffn_surgery.errors import SurgeryError, explained, read_versioned
from ffn_surgery.exporting.output import Output, locked
from ffn_surgery.runtime.identity import (
    SHOWN,
    bytes_in,
    contents,
    differences,
    identity,
    is_unchanged,
)
from ffn_surgery.runtime.ownership import json_with, require_ours, write_whole
from ffn_surgery.runtime.progress import is_main_process, log

_FORMAT_VERSION = 2
_RESULTS = {"convert": "converted", "recover": "recovered", "evaluate": "evaluation.json"}


class Steps:
    """Making one refuses a config that the finished steps do not match."""

    def __init__(self, run: RunOptions) -> None:
        self._output = Output(Path(run.out).resolve())
        converted, recovered, evaluation, out = (str(self.result(name)) for name in run.steps)
        test, training = run.steps["evaluate"], (run.steps["convert"], run.steps["recover"])
        is_a_test = not any(may_share_rows(test, each) for each in training)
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
        self._require_own_files()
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
        if self._stands(command) or (self.is_finished(command) and not self._changes(command)):
            log(f"`{command}` is finished already.")
            return
        log(f"Running `{command}`")
        if is_main_process():
            self._require_own_files()
            if command != "export":
                self.result("evaluate").unlink(missing_ok=True)
            self._write_stamp(command)
        work(self.options[command])

    def _stands(self, command: str) -> bool:
        """It is finished, or what was made from it is. Then it may have been deleted."""
        made_from_it = {"convert": ("convert", "recover"), "recover": ("recover",)}.get(command, ())
        return any(map(self.is_finished, (*made_from_it, "export")))

    def _require_own_files(self) -> None:
        require_ours(self._output.steps, Path.is_dir)
        require_ours(self.result("evaluate"), json_with("task", "metrics", "intervals"))
        for command in self.options:
            require_ours(self._stamp(command), json_with("options"))
        for command in ("convert", "recover"):
            # A stamp is written first, and would pass what is there off as the step's result.
            if not self._stamp(command).exists():
                require_ours(self.result(command), lambda p: p.is_dir() and not any(p.iterdir()))

    def _require_same_options(self) -> None:
        names = list(self.options)
        for index, command in enumerate(names):
            if self._stands(command) and (changes := self._changes(command)):
                later = [self.result(name) for name in names[index:]]
                if command == "convert":
                    later.append(Output(self.result("recover")).checkpoints)
                stale = [str(path) for path in later if path.is_dir()]
                raise SurgeryError(
                    f"`{command}` was finished with other options:{changes}",
                    f"Give another `out`, or to redo it, delete {' and '.join(stale)}.",
                )

    def _changes(self, command: str) -> str:
        stamp = self._stamp(command)
        with explained(f"{stamp} is damaged", "Give another `out`."):
            stored = read_versioned(stamp, _FORMAT_VERSION)
            now, then = self._described(command), stored["options"]
            if stored["format_version"] == 1:
                # It records neither those options nor any contents.
                return differences(then, {name: now[name] for name in now if name not in SHOWN})
            return differences(then, now) or "".join(
                f"\n  {name}: {path} has been edited"
                for name, path in self._local_paths(command).items()
                if not is_unchanged(path, stored["contents"][name])
            )

    def _local_paths(self, command: str) -> dict[str, Path]:
        given = {name: getattr(self.options[command], name, None) for name in ("model", "data")}
        sources = getattr(self.options[command], SOURCES, ())
        given |= {f"source {n}": each.data for n, each in enumerate(sources[1:], 2)}
        return {name: Path(path) for name, path in given.items() if path and Path(path).exists()}

    def _described(self, command: str) -> dict[str, Any]:
        paths = self._local_paths(command)
        sizes = {f"bytes of {name}": bytes_in(path) for name, path in paths.items()}
        return identity(self.options[command], is_finished=True) | sizes

    def _stamp(self, command: str) -> Path:
        return self._output.steps / f"{command}.options.json"

    def _write_stamp(self, command: str) -> None:
        records = {name: contents(path) for name, path in self._local_paths(command).items()}
        options = self._described(command)
        content = {"format_version": _FORMAT_VERSION, "options": options, "contents": records}
        write_whole(self._stamp(command), json.dumps(content, indent=2).encode())
