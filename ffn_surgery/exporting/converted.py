"""Open a converted model, and find the original that its record names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from ffn_surgery import modeling_swiglu
from ffn_surgery.config import Options
from ffn_surgery.errors import SurgeryError, explained, require_format
from ffn_surgery.exporting import record
from ffn_surgery.exporting.output import remembered_original, work_beside
from ffn_surgery.exporting.row_records import RowRecords
from ffn_surgery.models.adapter import merged
from ffn_surgery.models.linears import word_table
from ffn_surgery.models.load import Loader, weights_sha256
from ffn_surgery.models.source import Source
from ffn_surgery.report.schema import Report
from ffn_surgery.tasks.choose import task_class
from ffn_surgery.tasks.task import Subject

GIVE_ORIGINAL = "Give --original the hub name or folder of the model that was converted."


@dataclass(frozen=True)
class Converted:
    """`given` is what the user named: the model, or an adapter. `home` is the model, or that
    adapter's base.
    """

    given: Source
    home: Source
    loader: Loader
    report: Report

    @classmethod
    def open(cls, name: str, options: Options) -> Self:
        source = Source.locate(name, options.revision, options.trust_remote_code, True)
        return cls.of(source, getattr(options, "base", None))

    @classmethod
    def of(cls, given: Source, base: str | None = None) -> Self:
        home = given.base_of_adapter(base)
        if not home.is_converted:
            raise SurgeryError(
                f"{home.name} is not a converted model.",
                "Run `python -m ffn_surgery convert MODEL OUT` first, and give its OUT.",
            )
        with explained(f"The record of {home.name} is damaged", "Copy the folder again."):
            version = home.config["swiglu"]["format_version"]
            require_format(version, modeling_swiglu.FORMAT_VERSION, home.name)
            report = record.read(home)
        loader = merged(given, Loader(home)) if given.is_adapter else Loader(home)
        return cls(given, home, loader, record.brought_up_to_date(report, loader))

    @property
    def sources(self) -> tuple[Source, Source]:
        return self.given, self.home

    @property
    def row_records(self) -> RowRecords:
        return RowRecords(work_beside(self.home))

    def local_original(self) -> Path | None:
        return None if self.report.origin.name else remembered_original(self.home)

    def find_original(self, override: str | None) -> Loader:
        origin = self.report.origin
        if origin.name and override in (None, origin.name):
            name, revision = origin.name, origin.revision
        elif override:
            name, revision = override, None
        elif (path := self.local_original()) and path.is_dir():
            name, revision = str(path), None
        else:
            raise SurgeryError(
                f"The original of {self.given.name} was a local folder, now not found.",
                GIVE_ORIGINAL,
            )
        return Loader(Source.locate(name, revision, self.given.trust_remote_code))

    def comparable_original(self, override: str | None) -> Loader | SurgeryError:
        """Or why there is none. One that the user names must be the right one."""
        try:
            original = self.find_original(override)
        except SurgeryError as error:
            if override:
                raise
            return error
        if not (difference := self._difference_from(original)):
            return original
        if override:
            self.require_original(original, _sha256(original))
        return SurgeryError(
            f"{self.given.name} has {difference} than its original, so they cannot be compared.",
            "Measure it on labelled data.",
        )

    def _difference_from(self, original: Loader) -> str | None:
        both = self.loader, original
        if len({*map(_words, both)}) > 1:
            return "another vocabulary"
        if len({(task_class(Subject.of(each)), each.config.num_labels) for each in both}) > 1:
            return "another head"
        # Classes may also just have been given names.
        is_renamed = self.loader.config.id2label != original.config.id2label
        return "another head" if is_renamed and self.is_tuned() else None

    def require_original(self, loader: Loader, sha256: str) -> None:
        if self.report.origin.weights_sha256 not in (sha256, record.UNKNOWN):
            raise SurgeryError(
                f"The weights of {loader.source.name} are not those that "
                f"{self.given.name} was converted from.",
                GIVE_ORIGINAL,
            )

    def is_tuned(self) -> bool:
        """It reads the weights."""
        return self.report.is_tuned(_sha256(self.loader))


def _sha256(loader: Loader) -> str:
    return weights_sha256(loader.model(torch.device("cpu")))


def _words(loader: Loader) -> int | None:
    return None if (table := word_table(loader.skeleton)) is None else len(table)
