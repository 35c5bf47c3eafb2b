"""`export --push-to-hub`, against a stand-in for the Hub on loopback."""

import json

import pytest
from helpers import contents

import ffn_surgery
from ffn_surgery import SurgeryError


def as_uploaded(folder):
    return {path.as_posix(): data for path, data in contents(folder).items()}


@pytest.mark.parametrize("options", [{}, {"public": True}])
def test_the_folder_is_uploaded_and_private_by_default(options, hub, converted, out):
    ffn_surgery.export(converted, out, push_to_hub="secret-name", **options)
    assert hub.repositories == {
        "me/secret-name": {"private": not options, "files": as_uploaded(out)}
    }
    assert not any(b"secret-name" in data for data in contents(out).values())


def test_a_second_upload_leaves_none_of_the_first_ones_weights(hub, converted, tmp_path, out):
    ffn_surgery.export(converted, tmp_path / "whole", push_to_hub="world/model")
    files = hub.repositories["world/model"]["files"]
    ffn_surgery.export(converted, out, push_to_hub="world/model", max_shard_size="50KB")
    assert "model.safetensors" not in files
    assert files == as_uploaded(out)
    files["handler.py"] = b"Mine"
    with pytest.raises(SurgeryError, match=r"holds handler\.py"):
        ffn_surgery.export(converted, tmp_path / "third", push_to_hub="world/model")
    assert files == as_uploaded(out) | {"handler.py": b"Mine"}


@pytest.mark.parametrize(
    ("name", "token", "cause"),
    [
        ("me/open", "token", "is a public repository"),
        ("me/other", "token", "did not write"),
        ("me/a b", "token", "cannot be a repository's name"),
        ("me/new", "wrong", "Cannot upload"),
        ("me/new", None, "needs a token"),
    ],
)
def test_what_could_harm_or_fail_is_refused_first(
    name, token, cause, hub, converted, out, monkeypatch
):
    hub.repositories["me/open"] = {"private": False, "files": {}}
    hub.repositories["me/other"] = {"private": True, "files": {"model.safetensors": "Mine"}}
    before = json.dumps(hub.repositories)
    monkeypatch.setenv("HF_TOKEN", token or "token")
    monkeypatch.setattr("ffn_surgery.exporting.hub.get_token", lambda: token)
    monkeypatch.delattr("ffn_surgery.commands.export.on_cpu")
    with pytest.raises(SurgeryError, match=cause):
        ffn_surgery.export(converted, out, push_to_hub=name)
    assert json.dumps(hub.repositories) == before


def test_the_original_is_never_the_target(hub, converted_copy, out):
    stored = json.loads((converted_copy / "report.json").read_text())
    stored["origin"]["name"] = "me/Original"
    (converted_copy / "report.json").write_text(json.dumps(stored))
    with pytest.raises(SurgeryError, match="is the source model"):
        ffn_surgery.export(converted_copy, out, push_to_hub="original")


def test_a_failed_upload_can_be_run_again(hub, converted, out):
    hub.refuses_commits = True
    with pytest.raises(SurgeryError, match="Storage is full"):
        ffn_surgery.export(converted, out, push_to_hub="model")
    assert not out.exists()
    hub.refuses_commits = False
    ffn_surgery.export(converted, out, push_to_hub="model")
    assert hub.repositories["me/model"]["files"] == as_uploaded(out)


def test_an_edit_on_the_hub_is_never_overwritten(hub, converted, tmp_path, out):
    hub.repositories["me/model"] = {"private": True, "files": {"README.md": b"license: mit"}}
    ffn_surgery.export(converted, tmp_path / "first", push_to_hub="model")
    hub.repositories["me/model"]["files"]["README.md"] = b"Mine"
    hub.commits["me/model"].insert(0, "Update README.md")
    with pytest.raises(SurgeryError, match="did not write"):
        ffn_surgery.export(converted, out, push_to_hub="model")
    assert hub.repositories["me/model"]["files"]["README.md"] == b"Mine"
