"""Read a YAML file of options."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ffn_surgery.errors import SurgeryError, explained, unknown

type PathLike = str | os.PathLike[str]


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = _option(key.value), key.start_mark.line + 1
            if name in lines:
                raise SurgeryError(
                    f"The config file has `{name}` twice, on lines {lines[name]} and {line}.",
                    "Join the two, or delete one.",
                )
            lines[name] = line
        return super().construct_mapping(node, deep)


def _option(key: object) -> str:
    return str(key).lower().replace("-", "_")


class ConfigFile(NamedTuple):
    """`shared` options serve every command that has them, unless its section overrides them."""

    shared: dict[str, Any]
    sections: dict[str, dict[str, Any]]

    @classmethod
    def read(
        cls, path: PathLike | None, commands: Collection[str], options: Collection[str]
    ) -> "ConfigFile":
        with explained(
            f"Cannot read the config file {path}", "Give the path of a valid YAML file."
        ):
            shared = (
                {} if path is None else _mapping(yaml.load(Path(path).read_bytes(), _Loader), path)
            )
        sections = {command: _mapping(shared.pop(command, None), path) for command in commands}
        for key in shared:
            if key not in options:
                raise unknown_option(key, [*commands, *options])
        return cls(shared, sections)


def _mapping(node: object, path: PathLike | None) -> dict[str, Any]:
    if not isinstance(node, dict | None):
        raise SurgeryError(
            f"The config file {path} has {str(node)[:60]!r} where options should be.",
            "Write one option to a line, such as `tokens: 100000`.",
        )
    return {_option(key): value for key, value in (node or {}).items()}


def unknown_option(name: str, known: list[str]) -> SurgeryError:
    return unknown("option", name, known, "The command's --help lists its options.")
