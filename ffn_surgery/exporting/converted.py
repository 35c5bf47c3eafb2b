"""Open a converted model: read its record, and find the original that the record names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ffn_surgery import modeling_swiglu
from ffn_surgery.config import Options
from ffn_surgery.errors import SurgeryError, explained, require_format
from ffn_surgery.exporting.output import remembered_original, work_beside
from ffn_surgery.exporting.row_records import RowRecords
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.report.schema import FORMAT_VERSION, REPORT_NAME, Report

_GIVE_ORIGINAL = "Give --original the hub name or folder of the model that was converted."


@dataclass(frozen=True)
class Converted:
    loader: Loader
    report: Report

    @classmethod
    def open(cls, name: str, options: Options) -> Self:
        return cls.of(Source.locate(name, options.revision, options.trust_remote_code))

    @classmethod
    def of(cls, source: Source) -> Self:
        name = source.name
        if not source.is_converted:
            raise SurgeryError(
                f"{name} is not a converted model.",
                "Run `python -m ffn_surgery convert MODEL OUT` first, and give its OUT.",
            )
        if (stored := source.read_json(REPORT_NAME)) is None:
            raise SurgeryError(
                f"{name} has no {REPORT_NAME}, which records where it came from.",
                "Copy that file from the folder that `convert` wrote.",
            )
        with explained(f"The record of {name} is damaged", "Copy the folder again."):
            require_format(stored["format_version"], FORMAT_VERSION, name)
            require_format(
                source.config["swiglu"]["format_version"], modeling_swiglu.FORMAT_VERSION, name
            )
            return cls(Loader(source), Report.model_validate(stored))

    @property
    def row_records(self) -> RowRecords:
        return RowRecords(work_beside(self.loader.source))

    def local_original(self) -> Path | None:
        return None if self.report.origin.name else remembered_original(self.loader.source)

    def find_original(self, override: str | None) -> Loader:
        origin, trust = self.report.origin, self.loader.source.trust_remote_code
        if origin.name and override in (None, origin.name):
            name, revision = origin.name, origin.revision
        elif override:
            name, revision = override, None
        elif (path := self.local_original()) and path.is_dir():
            name, revision = str(path), None
        else:
            raise SurgeryError(
                f"The original of {self.loader.source.name} was a local folder, now not found.",
                _GIVE_ORIGINAL,
            )
        return Loader(Source.locate(name, revision, trust))

    def require_original(self, loader: Loader, sha256: str) -> None:
        if sha256 != self.report.origin.weights_sha256:
            raise SurgeryError(
                f"The weights of {loader.source.name} are not those that "
                f"{self.loader.source.name} was converted from.",
                _GIVE_ORIGINAL,
            )
