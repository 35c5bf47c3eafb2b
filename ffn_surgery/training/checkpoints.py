"""Checkpoints of a recovery. Each appears in one rename, and only when all of it is on disk."""

import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from ffn_surgery.data.stream import StreamState
from ffn_surgery.errors import explained, read_versioned
from ffn_surgery.exporting.output import CHECKPOINTS
from ffn_surgery.report.schema import Metrics, Stage
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.ownership import json_with, remove_ours, require_ours, tensors_named
from ffn_surgery.surgery.site import Record
from ffn_surgery.training.shards import Owned, read_parts, sync, write_part

FORMAT_VERSION = 2
_STATE, _UNFINISHED, _DISCARDED = "state.json", "unfinished", "discarded"
_STAGING = "ffn_surgery.unfinished."
_DAMAGED = "Delete that folder, and the checkpoint before it will be used."
_IS_STATE, _IS_PART = json_with("run_id", "recipe"), tensors_named(r"part-\d{5}\.safetensors")


class Start(Record):
    """Where the run's models were last found, and the hash of the one that it trains."""

    converted: str
    revision: str | None
    original: str | None
    weights_sha256: str


class State(Record):
    """`stage` is the report so far. Its `after` is empty unless this very step was measured.

    `recipe` is its identity, and `cursor` the stream's state.
    `logged` is the length of metrics.jsonl, and `parts` names the files of tensors.
    `rows_checksum` is of what the held-out rows and those of the first round hold.
    """

    format_version: int = FORMAT_VERSION
    run_id: str
    recipe: dict[str, Any]
    start: Start
    stage: Stage
    cursor: StreamState
    step: int = 0
    done: float = 0.0
    best_step: int = 0
    best: Metrics
    logged: int = 0
    rows_checksum: int | None = None
    parts: tuple[str, ...] = ()

    @property
    def is_of_first_recipe(self) -> bool:
        """A run that began before 0.9.0 keeps Adam, its frozen embeddings and its single pass."""
        return bool(self.stage.training and self.stage.training.optimizer == "Adam")

    @property
    def trains(self) -> dict[str, bool]:
        """The choices of `trained_weights`. Before 0.11.0, tied words were trained."""
        tied = self.stage.recipe.get("trains_tied_words", True)
        return {"words": not self.is_of_first_recipe, "tied": tied}

    def but(self, stage: dict[str, Any] | None = None, **changes: Any) -> "State":
        return self.model_copy(update=changes | {"stage": self.stage.model_copy(update=stage)})


def _is_our_file(path: Path) -> bool:
    return _IS_STATE(path) if path.name == _STATE else _IS_PART(path)


def _is_all_ours(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink() and all(map(_is_our_file, folder.iterdir()))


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
        return cls.latest(path) or cls.latest(path / CHECKPOINTS)

    @classmethod
    def latest(cls, folder: Path) -> "Checkpoint | None":
        return cls.open(found[max(found)]) if (found := _finished(folder)) else None

    @property
    def work(self) -> Path:
        """Its run's OUT.work, unless it has been moved."""
        return self.folder.absolute().parent.parent

    def read_into(self, tensors: Mapping[str, Tensor | Owned]) -> None:
        fault, cure = "is damaged", _DAMAGED
        if (release := self.state.stage.versions["transformers"]) != transformers.__version__:
            fault = "does not fit the model, whose weights transformers may have renamed"
            cure = f"Install transformers {release}, under which the run began."
        with explained(f"The checkpoint {self.folder} {fault}", cure):
            read_parts([self.folder / Path(name).name for name in self.state.parts], tensors)


def _finished(folder: Path) -> dict[int, Path]:
    matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in folder.glob("step-*"))
    return {int(match[1]): folder / match[0] for match in matches if match}


def require_own_checkpoints(folder: Path) -> None:
    """Another's may lie beside ours, but not under a name that we need."""
    require_ours(folder, Path.is_dir)
    for name in (_UNFINISHED, _DISCARDED):
        require_ours(folder / name, _is_all_ours)
    for path in _finished(folder).values():
        require_ours(path, lambda step: _IS_STATE(step / _STATE))


@dataclass(frozen=True)
class Checkpoints:
    """The `keep` latest are kept, and the best."""

    folder: Path
    world: World
    keep: int

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def latest(self) -> Checkpoint | None:
        return self.world.on_main(lambda: Checkpoint.latest(self.folder))

    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in filter(_is_our_file, self.folder.glob("*/*")))

    def save(self, state: State, tensors: Mapping[str, Tensor | Owned]) -> None:
        """A step that is saved already is left as it is."""
        world = self.world
        if world.on_main(self.path(state.step).is_dir):
            return
        # Over NFS, a machine may still take a name that was used before for the folder it was then.
        staging = self.folder / world.on_main(lambda: _STAGING + secrets.token_hex(6))
        part = f"part-{world.rank:05}.safetensors"

        def begin() -> None:
            self._clear_unfinished()
            with self._writing():
                staging.mkdir(parents=True)

        def write() -> str | None:
            with self._writing():
                return part if write_part(tensors, staging / part, world) else None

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
            world.on_main(begin)
            parts = tuple(filter(None, world.all_gather(write)))
            world.on_main(lambda: commit(parts))
        finally:
            if world.is_main:
                self._clear_unfinished()
                with suppress(OSError):
                    self.folder.rmdir()

    def discard_all(self) -> None:
        for step in sorted(_finished(self.folder)):
            self._discard(self.path(step))
        self._clear_unfinished()
        self._clear(self.folder / _DISCARDED)
        with suppress(OSError):
            self.folder.rmdir()

    def _discard(self, path: Path) -> None:
        """Renamed first, so that no half of a checkpoint is ever left under its name.

        One in which somebody has put a file of their own stays whole.
        """
        self._clear(discarded := self.folder / _DISCARDED)
        if _is_all_ours(path) and not discarded.exists():
            self._clear(path.rename(discarded))

    def _clear_unfinished(self) -> None:
        # Releases before 0.10.0 had one name for all.
        self._clear(self.folder / _UNFINISHED)
        for folder in self.folder.glob(f"{_STAGING}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _clear(self, folder: Path) -> None:
        if _is_all_ours(folder):
            remove_ours(folder, _is_our_file)

    def _writing(self) -> AbstractContextManager[None]:
        return explained(
            f"Cannot write a checkpoint in {self.folder}",
            "Free some space and run this again: the earlier checkpoints are whole.",
        )
