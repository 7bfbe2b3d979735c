"""A stand-in for the Hugging Face Hub on a loopback socket, which the real client downloads from."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

INFO = re.compile(r"/api/models/(?P<repo>[^/]+(/[^/]+)?)(/revision/(?P<revision>\w+))?")
TREE = re.compile(r"/api/models/(?P<repo>.+?)/tree/(?P<revision>\w+)")
FILE = re.compile(r"/(?P<repo>.+?)/resolve/(?P<revision>\w+)/(?P<file>.+)", re.DOTALL)


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    """`downloads` names each file whose content was asked for, and `requests` counts all calls."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # for each repository, the files of each commit, oldest first
        self.tokens = {}  # the one that opens each gated repository
        self.broken = set()  # files whose download fails
        self.holds = {}
        self.downloads = []
        self.requests = 0

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """From now on, connections are refused."""
        self.shutdown()
        self._thread.join()
        self.server_close()

    def publish(self, repo, files):
        """Make a commit that has these files, each a name with its bytes, and return its hash."""
        commits = self.commits.setdefault(repo, {})
        commit = digest(f"{repo} {len(commits)}".encode())
        commits[commit] = files
        return commit

    @contextmanager
    def holding(self, file, after):
        """Only the first `after` bytes of the file are sent, until the function that it gives is called."""
        released = threading.Event()
        self.holds[file] = (after, released)
        try:
            yield released.set
        finally:
            released.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = unquote(urlsplit(self.path).path)
        match = TREE.fullmatch(path) or INFO.fullmatch(path) or FILE.fullmatch(path)
        commits = self.server.commits.get(match["repo"]) if match else None
        if not commits:
            self.refuse(401, "RepoNotFound")
            return
        commit = match["revision"] if match["revision"] in commits else list(commits)[-1]
        files = commits[commit]
        if match.re is INFO:
            self.send_json({"id": match["repo"], "sha": commit})
        elif match.re is TREE:
            self.send_json(
                [
                    {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                    for name, content in files.items()
                ]
            )
        elif not self.is_admitted(match["repo"]):  # the Hub lists a gated repository's files to anyone
            self.refuse(401, "GatedRepo")
        elif match["file"] not in files:
            self.refuse(404, "EntryNotFound")
        else:
            self.send_file(match["file"], files[match["file"]], commit)

    do_HEAD = do_GET

    def is_admitted(self, repo):
        token = self.server.tokens.get(repo)
        return not token or self.headers["Authorization"] == f"Bearer {token}"

    def send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(content)}"', "Content-Length": len(content)}
        if self.command == "HEAD":
            self.send_head(200, headers)
            return
        self.server.downloads.append(name)
        if name in self.server.broken:
            self.refuse(500, "Broken")
            return
        self.send_head(200, headers)
        after, released = self.server.holds.get(name, (len(content), None))
        with suppress(ConnectionError):
            self.wfile.write(content[:after])
            if released:
                released.wait()
                self.wfile.write(content[after:])

    def send_json(self, value):
        body = json.dumps(value).encode()
        self.send_head(200, {"Content-Type": "application/json", "Content-Length": len(body)})
        self.wfile.write(body)

    def refuse(self, status, code):
        self.send_head(status, {"X-Error-Code": code, "Content-Length": 0})

    def send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
