"""A Hub of data sets on loopback, and a program that reads from it.

The clients take their endpoint from the environment when they are imported, so the reading
happens in a process of its own.
"""

import hashlib
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
FAILING = {"someone/busy": (429, ""), "someone/down": (503, "")}


class MockHub(ThreadingHTTPServer):
    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = repositories
        self.downloads = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?",
            unquote(urlsplit(self.path).path),
        )
        if route and (failure := FAILING.get(route[1])):
            return self.answer(failure[0], error=failure[1])
        if not route or route[1] not in self.server.repositories:
            return self.answer(404, error="RepoNotFound")
        name, action, path = route.groups()
        files = self.server.repositories[name]
        if action == "resolve" and path in files:
            if self.command == "GET":
                self.server.downloads.append(f"{name}/{path}")
            return self.answer(200, files[path])
        if action in (None, "revision"):
            listed = [{"rfilename": file} for file in files]
            return self.answer(200, {"id": name, "sha": COMMIT, "siblings": listed})
        if action == "tree" and (entries := self.tree(files, path)):
            return self.answer(200, entries)
        return self.answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def tree(self, files, folder):
        entries = [{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files]
        folders = {file.rpartition("/")[0] for file in files} - {""}
        entries += [{"type": "directory", "path": each, "oid": "0"} for each in sorted(folders)]
        if "recursive=true" in self.path.lower() and not folder:
            return entries
        return [each for each in entries if each["path"].rpartition("/")[0] == folder]

    def answer(self, status, content=b"", error=""):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def serve_requests():
    """Print each named source's splits or its error, and how many connections it took."""
    import datasets

    from uqtool.data.labels import Labels
    from uqtool.data.sources import Reader
    from uqtool.errors import InputError

    datasets.config.USE_PARQUET_EXPORT = False  # that service has a host of its own
    connections = []

    def watch(event, arguments):
        if event == "socket.getaddrinfo":
            assert arguments[0] == "127.0.0.1"
            connections.append(arguments)

    sys.addaudithook(watch)
    for line in sys.stdin:
        connections.clear()
        try:
            tables = {split: read() for split, read in Reader().open(line.strip()).splits.items()}
            result = {s: Labels.read(t, t.columns[-1], {}).values for s, t in tables.items()}
        except InputError as error:
            result = str(error)
        print(json.dumps([result, len(connections)]), flush=True)


if __name__ == "__main__":
    serve_requests()
