"""OUT and its sibling OUT.work. OUT appears in one rename, and only when it is complete."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ffn_surgery.errors import SurgeryError, explained, read_versioned
from ffn_surgery.models.source import Source
from ffn_surgery.runtime.distributed import ONE_PROCESS, World
from ffn_surgery.runtime.ownership import json_with, may_replace, require_ours, write_whole

CHECKPOINTS = "checkpoints"
_LOCK, _POINTER = "ffn_surgery.lock", "original.json"
_HOLDER = "ffn_surgery.holder"
_POINTER_VERSION = 1
_IS_POINTER = json_with("path")
_ANOTHER = "Give a new or empty folder as OUT."


def _work_folder(folder: Path) -> Path:
    return folder.parent / f"{folder.name}.work"


@dataclass(frozen=True)
class Output:
    folder: Path

    @classmethod
    def checked(cls, out: str, *sources: Source) -> "Output":
        """Refuse an OUT that could not be written, or whose writing could harm something."""
        folder = Path(out).resolve()
        for source in filter(None, (source.folder for source in sources)):
            if folder.is_relative_to(source):
                raise SurgeryError(
                    f"OUT ({out}) is, or is inside, the source model, which is never changed.",
                    "Give a new folder outside it as OUT.",
                )
            is_a_step = source.parent == cls(folder).steps
            if source.is_relative_to(_work_folder(folder)) and not is_a_step:
                raise SurgeryError(f"The source model is inside {out}.work.", _ANOTHER)
        if folder.is_file():
            raise SurgeryError(f"OUT ({out}) is a file.", _ANOTHER)
        cls(folder)._require_empty()
        require_ours(_work_folder(folder) / _POINTER, _IS_POINTER)
        if os.path.ismount(folder) or folder == Path.cwd():
            raise SurgeryError(
                f"OUT ({out}) is a mount point or the current folder, which cannot be replaced.",
                f"Give a folder inside it, such as {Path(out) / 'model'}.",
            )
        return cls(folder)

    def _require_empty(self) -> None:
        if self.folder.is_dir() and any(self.folder.iterdir()):
            raise SurgeryError(
                f"OUT ({self.folder}) already holds files; nothing was changed.", _ANOTHER
            )

    @property
    def work(self) -> Path:
        return _work_folder(self.folder)

    @property
    def staging(self) -> Path:
        return self.work / "ffn_surgery.export"

    @property
    def finished_steps(self) -> Path:
        return self.work / "finished_steps"

    @property
    def steps(self) -> Path:
        """Where `run` keeps what leads to OUT."""
        return self.work / "steps"

    @property
    def checkpoints(self) -> Path:
        return self.work / CHECKPOINTS

    @contextmanager
    def claimed(self, world: World = ONE_PROCESS) -> Iterator[None]:
        """Hold OUT against other runs."""
        with ExitStack() as stack:
            world.on_main(lambda: stack.enter_context(locked(self.work, self.folder)))
            # Another run may have finished since it was checked.
            world.on_main(self._require_empty)
            if not all(world.all_gather((self.work / _LOCK).exists)):
                raise SurgeryError(
                    f"Not every process sees {self.work}.",
                    "Give an OUT on a file system that all the machines share.",
                )
            try:
                yield
            except KeyboardInterrupt:
                # It would look like a model, and may not have been checked.
                shutil.rmtree(self.staging, ignore_errors=True)
                raise

    def require_space(self, size: int) -> None:
        if (free := shutil.disk_usage(self.work).free) < size:
            raise SurgeryError(
                f"This needs {size / 1e9:.2f} GB, and the disk has {free / 1e9:.2f} GB free.",
                "Free some space, or give an OUT on another disk.",
            )

    def publish(self, original: Path | None) -> None:
        """Move the staged export into place. A local original's path stays behind in OUT.work."""
        pointer = self.work / _POINTER
        if original and may_replace(pointer, _IS_POINTER):
            content = {"format_version": _POINTER_VERSION, "path": str(original)}
            write_whole(pointer, json.dumps(content).encode())
        cure = f"The finished model is in {self.staging}; move it where you want it."
        with explained(f"Cannot create {self.folder}", cure):
            if self.folder.is_dir():
                self.folder.rmdir()
            self.staging.rename(self.folder)


@contextmanager
def locked(work: Path, out: Path) -> Iterator[None]:
    """Hold a folder of work on `out`. One that ends up empty is removed, unless it began so."""
    lock = FileLock(work / _LOCK)
    with explained(f"Cannot write to {work}", "Give an OUT in a folder that you own."):
        was_empty = work.is_dir() and not any(work.iterdir())
        work.mkdir(parents=True, exist_ok=True)
        _free_from_an_earlier_start(work)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise SurgeryError(
                f"Another run is writing {out}.", "Wait for it, or give another OUT."
            ) from None
        if job := _job():
            write_whole(work / _HOLDER, json.dumps(job).encode())
        else:
            (work / _HOLDER).unlink(missing_ok=True)
    try:
        yield
    finally:
        for name in (_HOLDER, _LOCK):
            with suppress(OSError):
                (work / name).unlink()
        lock.release()
        if not was_empty:
            with suppress(OSError):
                work.rmdir()


def _job() -> tuple[str, int] | None:
    """Slurm's name for this job, and how often it has been requeued."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    name = f"{os.environ.get('SLURM_CLUSTER_NAME')} {os.environ['SLURM_JOB_ID']}"
    return name, int(os.environ.get("SLURM_RESTART_COUNT", "0"))


def _free_from_an_earlier_start(work: Path) -> None:
    """On a shared file system, a lock can outlive the machine that held it. Slurm starts a job
    again only once it is dead, so that job's own lock is sure to be stale.
    """
    with suppress(OSError, ValueError):
        name, restarts = json.loads((work / _HOLDER).read_bytes())
        if (job := _job()) and job[0] == name and job[1] > restarts:
            (work / _LOCK).unlink()


def work_beside(converted: Source) -> Path | None:
    return converted.folder and _work_folder(converted.folder)


def remembered_original(converted: Source) -> Path | None:
    """The local original that `publish` noted beside this converted model."""
    if (work := work_beside(converted)) and _IS_POINTER(pointer := work / _POINTER):
        with explained(f"{pointer} is damaged", "Delete it, and give --original."):
            return Path(read_versioned(pointer, _POINTER_VERSION)["path"])
    return None
