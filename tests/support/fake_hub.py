"""A Hugging Face Hub on loopback that serves one model from a directory, and can fail on request."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/model"


class FakeHub(ThreadingHTTPServer):
    def __init__(self, directory, handler_class=None):
        super().__init__(("127.0.0.1", 0), handler_class or HubHandler)
        self.files = {path.name: path.read_bytes() for path in directory.iterdir()}
        # The files of other repositories, by id. Any id that is not listed has `files`.
        self.other_repositories = {}
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        # `failure` is "hang", "disconnect", or a status and its headers. It applies to paths with `failing_path`.
        self.failure, self.failing_path = None, ""
        # The download of this file stops halfway, until `released` is set.
        self.stalled_file, self.released = None, threading.Event()

    @property
    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        self.files = next((files for name, files in hub.other_repositories.items() if name in path), hub.files)
        if hub.failure and hub.failing_path in path:
            self.send_failure(hub.failure)
        elif "/resolve/" in path:
            self.send_file(path.partition("/resolve/")[2].partition("/")[2])
        elif "/tree/" in path:
            self.send_json(
                [
                    {"type": "file", "path": name, "size": len(content), "oid": "0"}
                    for name, content in self.files.items()
                ]
            )
        else:
            self.send_json(
                {"id": REPOSITORY, "sha": hub.commit, "siblings": [{"rfilename": name} for name in self.files]}
            )

    def do_HEAD(self):
        self.do_GET()

    def send_failure(self, failure):
        if failure == "hang":
            self.server.released.wait(60)
        elif failure != "disconnect":
            self.send_head(*failure)

    def send_file(self, name):
        content = self.files[name]
        self.send_head(200, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": self.server.commit}, content)
        if self.command == "GET" and name == self.server.stalled_file:
            self.wfile.write(content[: len(content) // 2])
            self.server.released.wait(60)
        elif self.command == "GET":
            self.wfile.write(content)

    def send_json(self, value):
        content = json.dumps(value).encode()
        self.send_head(200, {}, content)
        self.wfile.write(content)

    def send_head(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
