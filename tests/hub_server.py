"""A Hugging Face Hub on loopback, for the real client, with faults on demand."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3


def _oid(name, data):
    if name.endswith((".json", ".jsonl", ".md")):
        return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    return hashlib.sha256(data).hexdigest()


class HubServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.release = threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.release.set()
        self.release = threading.Event()
        self.repos, self.tokens, self.faults, self.requests, self.waits = {}, {}, [], [], []

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def publish(self, repo, folder, revision="main"):
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        }
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit

    def fail(self, pattern, how, times=1):
        """Answer requests like `GET /path` with a status, or with "cut", "corrupt", "hang" or "drop"."""
        self.faults.append([pattern, how, times])

    @property
    def downloads(self):
        return sorted(request.split("/", 6)[6] for request in self.requests if re.match("GET .*/resolve/", request))


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _send(self, status, body=b"", headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def _fault(self, request):
        for fault in self.server.faults:
            if fault[2] and re.search(fault[0], request):
                fault[2] -= 1
                return fault[1]

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(request := f"{self.command} {unquote(url.path)}")
        fault = self._fault(request)
        if fault == "hang":
            self.server.release.wait(20)
        if fault in ("hang", "drop"):
            return None
        if isinstance(fault, int):
            echo = json.dumps({"error": f"failed for {self.headers.get('Authorization')}"}).encode()
            return self._send(fault, echo, {"Retry-After": 7} if fault == 429 else {})
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        if not found or found[1] not in self.server.repos:
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = map(unquote, found.groups())
        token = self.server.tokens.get(repo)
        if token and action == "resolve" and self.headers.get("Authorization") != f"Bearer {token}":
            return self._send(403, headers={"X-Error-Code": "GatedRepo"})
        if revision not in self.server.repos[repo]:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.repos[repo][revision]
        if action == "revision":
            return self._send(
                200,
                json.dumps({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}).encode(),
            )
        if action == "tree":
            return self._tree(url, files)
        if name not in files:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, headers = files[name], {"X-Repo-Commit": commit, "ETag": f'"{_oid(name, files[name])}"'}
        if fault == "corrupt":
            data = data[:-9] + bytes(byte ^ 1 for byte in data[-9:])
        if start := re.match(r"bytes=(\d+)-", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {start[1]}-{len(data) - 1}/{len(data)}"
            return self._send(206, data[int(start[1]) :], headers, fault == "cut")
        return self._send(200, data, headers, fault == "cut")

    do_HEAD = do_POST = do_GET

    def _tree(self, url, files):
        start, entries = int(parse_qs(url.query).get("cursor", [0])[0]), []
        for name, data in list(files.items())[start : start + PAGE]:
            oid = _oid(name, data)
            large = (
                {"oid": "0" * 40, "lfs": {"oid": oid, "size": len(data), "pointerSize": 130}} if len(oid) == 64 else {}
            )
            entries.append({"type": "file", "path": name, "size": len(data), "oid": oid, **large})
        following = f'<{self.server.url}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        self._send(200, json.dumps(entries).encode(), {"Link": following} if start + PAGE < len(files) else {})
