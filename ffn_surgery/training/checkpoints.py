"""Checkpoints of a recovery. Each appears in one rename, and only when all of it is on disk."""

import re
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import transformers
from torch import Tensor

from ffn_surgery.checkpoint.output import CHECKPOINTS
from ffn_surgery.errors import explained, read_versioned
from ffn_surgery.team import Team
from ffn_surgery.training.shards import read_parts, sync, write_part
from ffn_surgery.training.state import FORMAT_VERSION, State

_STATE, _UNFINISHED, _DISCARDED = "state.json", "unfinished", "discarded"
_DAMAGED = "Delete that folder, and the checkpoint before it will be used."


def named(kind: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{kind}/{name}": tensor for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        with explained(f"The checkpoint {folder} is damaged", _DAMAGED):
            stored = read_versioned(folder / _STATE, FORMAT_VERSION, folder)
            return cls(folder, State.model_validate(stored))

    @classmethod
    def at(cls, path: Path) -> "Checkpoint | None":
        """That checkpoint, or the latest in OUT.work or in its folder of checkpoints."""
        if (path / "config.json").exists():
            return None
        if (path / _STATE).is_file():
            return cls.open(path)
        found = _finished(path) or _finished(path / CHECKPOINTS)
        return cls.open(found[max(found)]) if found else None

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        fault, cure = "is damaged", _DAMAGED
        if (release := self.state.stage.versions["transformers"]) != transformers.__version__:
            fault = "does not fit the model, whose weights transformers may have renamed"
            cure = f"Install transformers {release}, under which the run began."
        with explained(f"The checkpoint {self.folder} {fault}", cure):
            read_parts([self.folder / Path(name).name for name in self.state.parts], tensors)


def _finished(folder: Path) -> dict[int, Path]:
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return {int(match[1]): folder / match[0] for match in matches if match}


@dataclass(frozen=True)
class Checkpoints:
    """The `keep` latest are kept, and the best."""

    folder: Path
    team: Team
    keep: int

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def latest(self) -> Checkpoint | None:
        return self.team.first(lambda: Checkpoint.at(self.folder))

    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*/*"))

    def save(self, state: State, tensors: Mapping[str, Tensor]) -> None:
        """A step that is saved already is left as it is."""
        team, staging = self.team, self.folder / _UNFINISHED
        if team.first(self.path(state.step).is_dir):
            return
        part = f"part-{team.rank:05}.safetensors"

        def begin() -> None:
            shutil.rmtree(staging, ignore_errors=True)
            with self._writing():
                staging.mkdir(parents=True)

        def write() -> str | None:
            with self._writing():
                return part if write_part(tensors, staging / part, team) else None

        def commit(parts: tuple[str, ...]) -> None:
            with self._writing():
                text = state.but(parts=parts).model_dump_json(indent=2)
                (staging / _STATE).write_text(text + "\n", encoding="utf-8")
                for path in (*(staging / name for name in (*parts, _STATE)), staging):
                    sync(path)
                staging.rename(self.path(state.step))
                sync(self.folder)
            steps = sorted(_finished(self.folder))
            for step in set(steps[: -self.keep]) - {state.best_step}:
                self._discard(self.path(step))

        try:
            team.first(begin)
            parts = tuple(filter(None, team.each(write)))
            team.first(lambda: commit(parts))
        finally:
            if team.leads:
                shutil.rmtree(staging, ignore_errors=True)
                with suppress(OSError):
                    self.folder.rmdir()

    def discard_all(self) -> None:
        for step in sorted(_finished(self.folder)):
            self._discard(self.path(step))
        shutil.rmtree(self.folder, ignore_errors=True)

    def _discard(self, path: Path) -> None:
        """Renamed first, so that no half of a checkpoint is ever left under its name."""
        shutil.rmtree(self.folder / _DISCARDED, ignore_errors=True)
        shutil.rmtree(path.rename(self.folder / _DISCARDED), ignore_errors=True)

    def _writing(self) -> AbstractContextManager[None]:
        return explained(
            f"Cannot write a checkpoint in {self.folder}",
            "Free some space and run this again: the earlier checkpoints are whole.",
        )
