"""The digests of the rows that each stage used. They could confirm a guess at a private row, so
they stay in OUT.work and are not published.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import save

from ffn_surgery.data.history import Digests, Earlier, History, UsedRows
from ffn_surgery.data.stream import held_out_of
from ffn_surgery.errors import explained, require_format, writing
from ffn_surgery.report.repeat import data_name
from ffn_surgery.report.schema import Report
from ffn_surgery.runtime.ownership import write_whole

_FORMAT_VERSION = 1
_KINDS = "fitted", "held_out"


@dataclass(frozen=True)
class RowRecords:
    """Those in one work folder. A model on the hub has none."""

    work: Path | None

    @property
    def _folder(self) -> Path | None:
        return self.work and self.work / "ffn_surgery.rows"

    def write(self, run_id: str | None, sources: Sequence[UsedRows]) -> None:
        """One round's. Writing it again changes nothing."""
        for name, rows in zip(_names(run_id, len(sources)), sources, strict=True):
            if self._folder and run_id and len(rows.fitted.array):
                arrays = {kind: getattr(rows, kind).array for kind in _KINDS}
                content = save(arrays, {"format_version": str(_FORMAT_VERSION)})
                with writing(self.work):
                    self._folder.mkdir(exist_ok=True)
                    write_whole(self._folder / f"{name}-{rows.checksum:08x}.safetensors", content)

    def copy_from(self, other: "RowRecords", report: Report) -> None:
        for path in (path for stage in report.stages for path in other._files(stage.run_id)):
            if self._folder and not (self._folder / path.name).exists():
                self._folder.mkdir(exist_ok=True)
                write_whole(self._folder / path.name, path.read_bytes())

    def history(self, report: Report) -> History:
        earlier = []
        for stage in filter(data_name, report.stages):
            wanted = stage.options.get("held_out_tokens", 0)
            parts = [
                (each.fingerprint, min(each.measured_tokens, held_out_of(wanted, each.share)))
                for each in stage.sources
            ] or [(stage.fingerprint, min(stage.held_out_tokens, wanted))]
            for name, part in zip(_names(stage.run_id, len(parts)), parts, strict=True):
                earlier.append(Earlier(*part, self._read(name)))
        return History(earlier)

    def _files(self, name: str | None) -> list[Path]:
        return sorted(self._folder.glob(f"{name}-*.safetensors")) if self._folder and name else []

    def _read(self, name: str | None) -> UsedRows | None:
        rounds = []
        for path in self._files(name):
            with (
                explained(f"{path} is damaged", "Delete its folder."),
                safe_open(path, "np") as file,
            ):
                require_format(int(file.metadata()["format_version"]), _FORMAT_VERSION, path)
                rounds.append(UsedRows(*(Digests(file.get_tensor(kind)) for kind in _KINDS)))
        return UsedRows.joined(rounds) if rounds else None


def _names(run_id: str | None, sources: int) -> list[str | None]:
    """Each of several sources has a record of its own."""
    return [run_id] if sources == 1 else [f"{run_id}-{n}" for n in range(1, sources + 1)]
