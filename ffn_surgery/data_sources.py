"""Several sources of data as users give them, each with a weight and settings of its own."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ffn_surgery.errors import SurgeryError, unknown

_SETTING = re.compile(r",\s*(?=[\w-]+=)")
_FORM = "Give each as PATH, or with settings as PATH,weight=2,split=train."


class DataSource(BaseModel):
    """A setting that is None is the command's own option of that name."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    data: str = Field(min_length=1)
    weight: float = Field(1.0, gt=0)
    data_config: str | None = None
    split: str | None = None
    text_column: str | None = None
    pair_column: str | None = None
    target_column: str | None = None
    language: str | None = None
    prefix: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={"data"}, exclude_defaults=True)


def as_argument(data: str, settings: dict[str, Any]) -> str:
    """What `--data` reads as this source."""
    shown = (f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in settings.items())
    return ",".join([data, *shown])


def as_text(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    return str(Path(text).expanduser()) if text.startswith("~/") else text


def read_sources(given: object) -> list[DataSource]:
    """From one source, a list of them, or a mapping from each to its weight."""
    if given in ([], (), {}):
        raise SurgeryError("`data` lists no source.", "Give at least one, or leave it out.")
    if isinstance(given, dict) and "data" not in given:
        given = [{"data": data, "weight": weight} for data, weight in given.items()]
    return [_source(each) for each in (given if isinstance(given, list | tuple) else [given])]


def _source(given: object) -> DataSource:
    if not isinstance(given, dict):
        text = as_text(given)
        # A path may look like a setting too.
        is_plain = not isinstance(text, str) or os.path.lexists(text)
        data, *settings = [text] if is_plain else _SETTING.split(str(text))
        given = {"data": data} | dict(str(each).split("=", 1) for each in settings)
    fields = {str(name).lower().replace("-", "_"): value for name, value in given.items()}
    if strange := fields.keys() - DataSource.model_fields.keys():
        raise unknown("setting of a source", min(strange), DataSource.model_fields, _FORM)
    try:
        return DataSource.model_validate(fields | {"data": as_text(fields.get("data"))})
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"A source's `{fault['loc'][0]}` is {fault['input']!r}."
        raise SurgeryError(cause, f"{fault['msg']}. {_FORM}") from None
