"""What of a source was not used, by reason."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ffn_surgery.runtime.progress import log

EMPTY = "it is empty"
REPEAT = "it repeats another row"
HELD_OUT_EARLIER = "an earlier step held it out"


@dataclass
class LeftOut:
    """A reason may be published, so only the log names a file."""

    rows: Counter[str] = field(default_factory=Counter)
    files: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    _examples: dict[str, Path] = field(default_factory=dict)

    def add(self, other: "LeftOut") -> "LeftOut":
        self.rows.update(other.rows)
        self.files.update(other.files)
        self.truncated += other.truncated
        return self

    def file(self, path: Path, reason: str) -> None:
        self.files[reason] += 1
        self._examples.setdefault(reason, path)

    def show_files(self) -> None:
        for line, example in zip(
            skipped("Files", self.files), self._examples.values(), strict=True
        ):
            log(f"{line}, such as {example}")

    def show_rows(self) -> None:
        for line in skipped("Rows", self.rows):
            log(line)


def skipped(what: str, counts: Mapping[str, int]) -> list[str]:
    return [f"{what} skipped because {why}: {count:,}" for why, count in counts.items() if count]
