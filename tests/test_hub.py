"""`export --push-to-hub`, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import contents
from huggingface_hub import constants

import ffn_surgery
from ffn_surgery import SurgeryError

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Weights arrive through Git LFS, and the other files inside the commit."""

    def do_GET(self):
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        if self.headers["authorization"] != "Bearer token":
            self.answer({"error": "Invalid token"}, 401)
        elif self.path == "/api/whoami-v2":
            self.answer({"name": "me"})
        elif repository := self.server.repositories.get(name):
            files = [{"rfilename": file} for file in repository["files"]]
            self.answer(
                {"id": name, "sha": COMMIT, "private": repository["private"], "siblings": files}
            )
        else:
            self.answer({}, 404, "RepoNotFound")

    def do_PUT(self):
        self.server.blobs[self.path[1:]] = self.body()
        self.answer({})

    def do_POST(self):
        body, server = self.body(), self.server
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private", asked.get("visibility") == "private")
            status = 409 if name in server.repositories else 200
            server.repositories.setdefault(name, {"private": private, "files": {}})
            self.answer({"url": f"{server.url}/{name}"}, status)
        elif "/preupload/" in self.path:
            modes = [
                {"path": path, "shouldIgnore": False}
                | {"uploadMode": "lfs" if path.endswith(".safetensors") else "regular"}
                for path in (file["path"] for file in json.loads(body)["files"])
            ]
            self.answer({"files": modes})
        elif self.path.endswith("/batch"):
            objects = [
                each | {"actions": {"upload": {"href": f"{server.url}/{each['oid']}"}}}
                for each in json.loads(body)["objects"]
            ]
            self.answer({"objects": objects})
        elif "/commit/" in self.path:
            self.commit(self.path.removeprefix("/api/models/").partition("/commit/")[0], body)
        else:
            self.answer({})

    def commit(self, name, body):
        if self.server.refuses_commits:
            return self.answer({"error": "Storage is full"}, 403)
        files = self.server.repositories[name]["files"]
        for key, value in (json.loads(line).values() for line in body.splitlines()):
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        return self.answer(
            {"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        )

    def body(self):
        return self.rfile.read(int(self.headers["content-length"]))

    def answer(self, content, status=200, code=""):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.blobs, server.refuses_commits = {}, {}, False
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "token")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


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
    ffn_surgery.export(converted, tmp_path / "whole", push_to_hub="team/model")
    files = hub.repositories["team/model"]["files"]
    files["notes.txt"] = b"Mine"
    ffn_surgery.export(converted, out, push_to_hub="team/model", max_shard_size="50KB")
    assert "model.safetensors" not in files
    assert files == as_uploaded(out) | {"notes.txt": b"Mine"}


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
    monkeypatch.setattr("ffn_surgery.checkpoint.hub.get_token", lambda: token)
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
