"""Find a checkpoint, in a folder or on the hub, and refuse the kinds that cannot be used."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from huggingface_hub import ModelCard, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub import constants as hub_settings
from huggingface_hub.errors import EntryNotFoundError
from transformers.utils import cached_file

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.runtime.progress import log

_LICENCE_FILES = "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"
_INHERITED = "license", "license_name", "license_link", "language", "pipeline_tag"
# Without any other file that it needs, a command fails.
_MISSED_QUIETLY = "modules.json", "README.md"
ADAPTER_CONFIG = "adapter_config.json"
UNQUANTISED = "Convert the full-precision checkpoint that it was made from, then quantise that."


@dataclass(frozen=True)
class Source:
    """A checkpoint. On the hub, `revision` is the commit, so all its files are of one state."""

    name: str
    revision: str | None
    trust_remote_code: bool

    def __post_init__(self) -> None:
        # A timeout that means "never" overflows when the hub's client opens a connection.
        hub_settings.HF_HUB_ETAG_TIMEOUT = min(hub_settings.HF_HUB_ETAG_TIMEOUT, 10**6)

    @classmethod
    def locate(
        cls, name: str, revision: str | None, trust_remote_code: bool, may_be_adapter: bool = False
    ) -> Self:
        path = Path(name)
        if path.is_file():
            raise SurgeryError(f"{name} is a file.", "Give the folder that holds config.json.")
        if not path.exists() and (name.startswith((".", "/")) or name.count("/") > 1):
            raise SurgeryError(f"There is no model at {name}.", "Check the path.")
        cure = "Check the name, --revision and your connection; if private, run `hf auth login`."
        with explained(f"Cannot find the model {name}, as a folder or on the hub", cure):
            config = cached_file(
                name, "config.json", revision=revision, _raise_exceptions_for_missing_entries=False
            )
        with suppress(SurgeryError):
            config = config or cls(name, revision, trust_remote_code).file(ADAPTER_CONFIG)
        if config is None:
            raise SurgeryError(
                f"Cannot find the model {name}: there is no config.json in a folder or hub "
                "repository of that name.",
                f"Give a folder written by `save_pretrained`, or a hub name. {cure}",
            )
        source = cls(name, None if path.exists() else Path(config).parent.name, trust_remote_code)
        if source.is_adapter:
            if not may_be_adapter:
                raise _adapter_error(name)
            return source
        if "configuration_files" in source.config:
            # transformers would read another config, which may name other weights, even pickles.
            raise SurgeryError(
                f"The config.json of {name} points at others, in `configuration_files`.",
                "Copy the one that applies over config.json, without that key.",
            )
        if source.config.get("quantization_config") or source.config.get("quantization"):
            raise SurgeryError(f"{name} is quantised.", UNQUANTISED)
        return source

    @property
    def folder(self) -> Path | None:
        return Path(self.name).resolve() if Path(self.name).is_dir() else None

    @property
    def hub_arguments(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def is_adapter(self) -> bool:
        return bool(self.file(ADAPTER_CONFIG))

    def base_of_adapter(self, override: str | None) -> "Source":
        """A whole model is its own."""
        if not self.is_adapter:
            if override:
                raise SurgeryError(
                    f"{self.name} is neither an adapter nor a checkpoint.", "Leave out --base."
                )
            return self
        fields = self.read_json(ADAPTER_CONFIG)
        name = override or str(fields.get("base_model_name_or_path") or "")
        try:
            revision = None if override else fields.get("revision")
            return self.locate(name, revision, self.trust_remote_code)
        except SurgeryError as error:
            raise SurgeryError(
                f"{self.name} is an adapter, and its base will not open. {error.cause}",
                "Give --base the model that it was trained on.",
            ) from None

    @property
    def is_converted(self) -> bool:
        return "swiglu" in self.config and isinstance(self.config["swiglu"], dict)

    @property
    def is_grafted(self) -> bool:
        """Converted, and not into a native format."""
        return self.is_converted and "native" not in self.config["swiglu"]

    def file(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, downloaded if need be."""
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        if name not in self._fetched:
            self._fetched[name] = self._fetch(name)
        return self._fetched[name]

    @cached_property
    def _fetched(self) -> dict[str, Path | None]:
        return {}

    def _fetch(self, name: str) -> Path | None:
        # Besides a path and None, it may answer that the file is known not to exist.
        if cached := try_to_load_from_cache(self.name, name, revision=self.revision):
            return Path(cached) if isinstance(cached, str) else None
        if is_offline_mode():
            if name in _MISSED_QUIETLY:
                log(f"Offline, and {name} of {self.name} is not cached: it is taken to have none.")
            return None
        cure = "Check your connection. To use only what is cached, set HF_HUB_OFFLINE=1."
        with explained(f"Cannot fetch {name} of {self.name}", cure):
            try:
                return Path(hf_hub_download(self.name, name, revision=self.revision))
            except EntryNotFoundError as error:
                # A mirror's plain 404 is reported as a failure to connect.
                answer = getattr(error, "response", None) or getattr(
                    error.__cause__, "response", None
                )
                if getattr(answer, "status_code", None) != HTTPStatus.NOT_FOUND:
                    raise
        return None

    def read_json(self, name: str, kind: type = dict) -> Any:
        if (path := self.file(name)) is None:
            return None
        with explained(f"{name} of {self.name} is damaged", "Copy or download it again."):
            return kind(json.loads(path.read_bytes()))

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json") or {}

    @cached_property
    def licence_files(self) -> list[Path]:
        return list(filter(None, map(self.file, _LICENCE_FILES)))

    @cached_property
    def card(self) -> dict[str, str | list[str]]:
        """What a model made from this one inherits of its model card."""
        if (path := self.file("README.md")) is None:
            return {}
        with explained(f"The header of the model card {path} is damaged", "Mend or remove it."):
            # A space after the header's dashes would hide it, and so lose the licence.
            lines = map(str.rstrip, path.read_text("utf-8-sig", "replace").split("\n"))
            header = ModelCard("\n".join(lines), True).data.to_dict()
        return {
            key: [*map(_as_text, value)] if isinstance(value, list) else _as_text(value)
            for key in _INHERITED
            if (value := header.get(key)) not in (None, "", [])
        }


def _as_text(value: object) -> str:
    """YAML reads `no`, the code of Norwegian, as false."""
    return "no" if value is False else str(value)


def _adapter_error(name: str) -> SurgeryError:
    return SurgeryError(
        f"{name} is an adapter (it has adapter_config.json), not a whole model.",
        "Merge it into its base model with peft's `merge_and_unload()`, save that, and convert it.",
    )
