"""A hub mirror on loopback. Like some real ones, it serves files by name and answers 404 for listings."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # files, by repository and commit
        self.branches = {}  # commits, by repository and branch
        self.failing = {}  # statuses, by file
        self.downloads = []
        self.lists = False
        self.before_download = lambda file: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, name, folder, branch="main"):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[name, commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.branches[name, branch] = commit
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path)
        if hub.lists and (listing := re.match(r"/api/models/(.+)/tree/(\w+)", path)):
            entries = [
                {"type": "file", "path": f, "size": 1, "oid": "0"} for f in hub.commits[listing.groups()]
            ]
            return self._answer(200, json.dumps(entries).encode())
        if not (wanted := re.fullmatch("/(.+)/resolve/([^/]+)/(.+)", path)):
            return self._answer(404)
        name, revision, file = wanted.groups()
        commit = hub.branches.get((name, revision), revision)
        content = hub.commits.get((name, commit), {}).get(file)
        if content is None or file in hub.failing:
            return self._answer(hub.failing.get(file, 404))
        if self.command == "GET":
            hub.downloads.append(file)
            hub.before_download(file)
        self._answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()})

    do_HEAD = do_GET

    def _answer(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
