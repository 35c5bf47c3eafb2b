"""Upload an export to the Hub, in one commit, and never in public unless that was asked for."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ffn_surgery.config import ExportOptions
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.report.card import CARD_NAME
from ffn_surgery.runtime.progress import log

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_COMMIT_MESSAGE = "Upload a model made by ffn_surgery"
_ANOTHER = "Give --push-to-hub a new name."


@dataclass(frozen=True)
class Repository:
    name: str
    public: bool

    @classmethod
    def checked(cls, options: ExportOptions, *sources: str | None) -> Self | None:
        """Refuse now what could not be uploaded later. `sources` are hub names, never changed."""
        if not (name := options.push_to_hub):
            if options.public:
                raise SurgeryError("--public is for an upload.", "Give --push-to-hub as well.")
            return None
        with explained(f"`{name}` cannot be a repository's name", "Give it as OWNER/NAME."):
            validate_repo_id(name)
        if not get_token():
            raise SurgeryError("An upload needs a token.", "Run `hf auth login`, or set HF_TOKEN.")
        with _talking(name):
            user = HfApi().whoami()["name"]
        repository = cls(name if "/" in name else f"{user}/{name}", options.public)
        if repository.name.lower() in [source.lower() for source in sources if source]:
            raise SurgeryError(f"{name} is the source model, which is never changed.", _ANOTHER)
        repository._look()
        return repository

    def upload(self, folder: Path) -> None:
        api, paths = HfApi(), sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path for path in paths}
        with _talking(self.name):
            api.create_repo(self.name, private=not self.public, exist_ok=True)
        # Again, since hours may have passed.
        info = self._look()
        stale = sorted(_files(info) - files.keys())
        # Another model's files could be loaded with this one, and are not ours to delete.
        if other := next((name for name in stale if not _WEIGHTS.fullmatch(name)), None):
            raise SurgeryError(
                f"{self.name} holds {other}, which this upload would not replace.",
                f"{_ANOTHER} Or delete that file there.",
            )
        with _talking(self.name):
            changes: list[Any] = [*map(CommitOperationDelete, stale)]
            changes += map(CommitOperationAdd, files, files.values())
            api.create_commit(
                self.name, changes, commit_message=_COMMIT_MESSAGE, parent_commit=info.sha
            )
        log(f"Uploaded to {self.name}, which is {'private' if info.private else 'public'}.")

    def _look(self) -> Any:
        """What the Hub says of it, or None if it does not exist."""
        with _talking(self.name):
            try:
                info = HfApi().model_info(self.name)
            except RepositoryNotFoundError:
                return None
        if not info.private and not self.public:
            raise SurgeryError(
                f"{self.name} is a public repository.", f"{_ANOTHER} Or give --public to publish."
            )
        if _files(info) and not self._is_ours(info):
            raise SurgeryError(
                f"{self.name} holds files, or edits, that ffn_surgery did not write.", _ANOTHER
            )
        return info

    def _is_ours(self, info: Any) -> bool:
        """The Hub's own first commit may hold a card, with nothing but the licence."""
        with _talking(self.name):
            latest, *earlier = HfApi().list_repo_commits(self.name, revision=info.sha)
        is_new = not earlier and latest.title == "initial commit" and _files(info) == {CARD_NAME}
        return is_new or latest.title == _COMMIT_MESSAGE


def _files(info: Any) -> set[str]:
    return {each.rfilename for each in info.siblings or ()} - {".gitattributes"}


def _talking(name: str) -> AbstractContextManager[None]:
    return explained(
        f"Cannot upload to {name}",
        "Check your connection, and that your token may write there. Then run this again.",
    )
