"""The package's own texts: openings to fit on, and probes to measure on."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple


class ProbeText(NamedTuple):
    name: str
    kind: str
    text: str


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((files(__name__) / name).read_text(encoding="utf-8"))


@cache
def openings() -> list[str]:
    return list(_read("openings.toml")["openings"])


@cache
def probe_texts() -> list[ProbeText]:
    return [ProbeText(name, **fields) for name, fields in _read("probes.toml").items()]
