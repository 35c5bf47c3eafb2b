"""The digests of the rows that each stage used. They could confirm a guess at a private row, so
they stay in OUT.work and are not published.
"""

from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import save

from ffn_surgery.data.history import Digests, Earlier, History, UsedRows
from ffn_surgery.errors import explained, require_format, writing
from ffn_surgery.report.repeat import data_name
from ffn_surgery.report.schema import Report, Stage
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

    def write(self, run_id: str | None, rows: UsedRows) -> None:
        """One round's. Writing it again changes nothing."""
        if not (self._folder and run_id and len(rows.fitted.array)):
            return
        arrays = {kind: getattr(rows, kind).array for kind in _KINDS}
        content = save(arrays, {"format_version": str(_FORMAT_VERSION)})
        with writing(self.work):
            self._folder.mkdir(exist_ok=True)
            write_whole(self._folder / f"{run_id}-{rows.checksum:08x}.safetensors", content)

    def copy_from(self, other: "RowRecords", report: Report) -> None:
        for path in (path for stage in report.stages for path in other._files(stage)):
            if self._folder and not (self._folder / path.name).exists():
                self._folder.mkdir(exist_ok=True)
                write_whole(self._folder / path.name, path.read_bytes())

    def history(self, report: Report) -> History:
        earlier = []
        for stage in filter(data_name, report.stages):
            held_out = min(stage.held_out_tokens, stage.options.get("held_out_tokens", 0))
            earlier.append(Earlier(stage.fingerprint, held_out, self._read(stage)))
        return History(earlier)

    def _files(self, stage: Stage) -> list[Path]:
        if not (self._folder and stage.run_id):
            return []
        return sorted(self._folder.glob(f"{stage.run_id}-*.safetensors"))

    def _read(self, stage: Stage) -> UsedRows | None:
        rounds = []
        for path in self._files(stage):
            with (
                explained(f"{path} is damaged", "Delete its folder."),
                safe_open(path, "np") as file,
            ):
                require_format(int(file.metadata()["format_version"]), _FORMAT_VERSION, path)
                rounds.append(UsedRows(*(Digests(file.get_tensor(kind)) for kind in _KINDS)))
        return UsedRows.joined(rounds) if rounds else None
