"""metrics.jsonl, and the same numbers in accelerate's trackers."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ffn_surgery.errors import SurgeryError, explained, writing
from ffn_surgery.runtime.ownership import require_ours
from ffn_surgery.training.checkpoints import State
from ffn_surgery.training.launch import Cluster

NAME = "metrics.jsonl"
_FORMAT_VERSION = 1
_OPENING = b'{"format_version": %d, "event": "' % _FORMAT_VERSION

# Takes an event's name, the step and its values, and returns the length of the file.
type Note = Callable[[str, int, Mapping[str, Any]], int]


def require_own_log(work: Path) -> None:
    def is_ours(path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            # A kill may have cut the last line short.
            return all(_OPENING.startswith(line[: len(_OPENING)].rstrip(b"\0\n")) for line in file)

    require_ours(work / NAME, is_ours)


def require_trackers(wanted: Sequence[str], cluster: Cluster) -> None:
    """accelerate leaves out, without a word, a tracker that is not installed."""
    if missing := {*wanted} - {str(each) for each in cluster.accelerator.log_with}:
        raise SurgeryError(
            f"--tracker {min(missing)} is not installed.", f"Run `pip install {min(missing)}`."
        )


@contextmanager
def metrics_logger(work: Path, state: State, cluster: Cluster) -> Iterator[Note]:
    """What was logged after the checkpoint is dropped, since those steps will be taken again."""
    accelerator, path = cluster.accelerator, work / NAME
    with ExitStack() as stack:

        def start() -> None:
            require_own_log(work)
            with path.open("ab") as file:
                file.truncate(min(state.logged, file.tell()))
            settings = {name: str(value) for name, value in state.stage.options.items()}
            names = {
                "wandb": {"id": state.run_id, "resume": "allow", "dir": work},
                "mlflow": {"run_name": state.run_id},
            }
            with explained("A tracker cannot start", "Check its settings, or leave out --tracker."):
                accelerator.init_trackers("ffn_surgery", settings, names)
            for tracker in accelerator.trackers:
                stack.callback(tracker.finish)

        def note(event: str, step: int, values: Mapping[str, Any]) -> int:
            if not cluster.world.is_main:
                return 0
            line = {"format_version": _FORMAT_VERSION, "event": event, "step": step, **values}
            with (
                writing(path),
                path.open("ab") as file,
            ):
                file.write(json.dumps(line).encode() + b"\n")
                length = file.tell()
            if event != "start":
                # MLflow takes no plus sign in a name.
                numbers = {f"{event}/{name}".replace("+", ""): n for name, n in values.items()}
                accelerator.log(numbers, step)
            return length

        cluster.world.on_main(start)
        yield note
