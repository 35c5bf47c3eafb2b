"""As much of the Hub as an upload needs, on loopback."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Weights arrive through Git LFS, and the other files inside the commit."""

    def do_GET(self):
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        if self.headers["authorization"] != "Bearer token":
            self.answer({"error": "Invalid token"}, 401)
        elif self.path == "/api/whoami-v2":
            self.answer({"name": "me"})
        elif "/commits/" in name:
            fields = {
                "id": COMMIT,
                "authors": [],
                "date": "2027-01-01T00:00:00.000Z",
                "message": "",
            }
            titles = self.server.commits.get(name.partition("/commits/")[0], ["initial commit"])
            self.answer([fields | {"title": title} for title in titles])
        elif repository := self.server.repositories.get(name):
            files = [{"rfilename": file} for file in repository["files"]]
            self.answer(
                {"id": name, "sha": COMMIT, "private": repository["private"], "siblings": files}
            )
        else:
            self.answer({}, 404, "RepoNotFound")

    def do_HEAD(self):
        """A mirror does not say why it has no file."""
        code = "EntryNotFound" * self.path.endswith("absent.json")
        self.answer({}, 404 if "absent" in self.path else 403, code)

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
            if key == "header":
                self.server.commits.setdefault(name, ["initial commit"]).insert(0, value["summary"])
            elif key == "file":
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


@contextmanager
def serving(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.blobs, server.refuses_commits = {}, {}, False
        server.commits = {}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "token")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
