"""A Hugging Face Hub on loopback, with uploads and a Xet store, for the real client and hf_xet. It fails on demand."""

import base64
import hashlib
import json
import re
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3


CHUNK = 1 << 16
MASK = "*" * 64


def _is_large(name):
    return not name.endswith((".json", ".jsonl", ".md", ".gitattributes", "/texts"))


def _chunks(data):
    """As a Xet store keeps them: each has a version, its packed size, its compression (none) and its own size."""
    pieces = [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]
    return [(b"\0" + len(piece).to_bytes(3, "little")) * 2 + piece for piece in pieces]


def _unpacked(xorb):
    """Its chunks. Those of the third scheme had their bytes dealt into four groups before LZ4 packed them."""
    import pyarrow as pa

    while xorb[:1] == b"\0":
        packed, scheme, size = int.from_bytes(xorb[1:4], "little"), xorb[4], int.from_bytes(xorb[5:8], "little")
        data, xorb = xorb[8 : 8 + packed], xorb[8 + packed :]
        data = pa.decompress(data, size, "lz4", asbytes=True) if scheme else data
        chunk = bytearray(data)
        for group in range(4 if scheme == 2 else 0):
            chunk[group::4], data = data[: len(chunk[group::4])], data[len(chunk[group::4]) :]
        yield bytes(chunk)


def _files_of_shard(shard, xorbs):
    """A shard has records of 48 bytes: for each file a head, the runs of chunks that make it, and some hashes."""
    records = (shard[start : start + 48] for start in range(48, len(shard), 48))
    while (head := next(records))[:32] != b"\xff" * 32:
        flags, count = struct.unpack_from("<II", head, 32)
        runs = [struct.unpack("<4Q8xII", next(records)) for _ in range(count)]
        yield b"".join(b"".join(xorbs[("%016x" * 4) % tuple(key)][start:stop]) for *key, start, stop in runs)
        for _ in range(count * (flags >> 31) + (flags >> 30 & 1)):
            next(records)


def _spoiled(data):
    return data[:-9] + bytes(byte ^ 1 for byte in data[-9:])


class HubServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.release = threading.Event()
        self.xorbs = {}  # these stay, since hf_xet remembers what it has sent
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.release.set()
        self.release = threading.Event()
        self.repos, self.tokens, self.faults, self.requests, self.waits = {}, {}, [], [], []
        self.xet, self.git_hash, self.stored = False, "sha1", {}
        self.hanging = threading.Event()
        self.private, self.uploaded, self.commits = set(), {}, []
        self.signature = None  # with one, large files redirect to another host, which wants it
        self.may_write, self.drops_every = True, 0

    def oid(self, name, data):
        if _is_large(name):
            return hashlib.sha256(data).hexdigest()
        return hashlib.new(self.git_hash, b"blob %d\0" % len(data) + data).hexdigest()

    def xet_hash(self, data):
        return next(key for key, stored in self.stored.items() if stored == data)

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def publish(self, repo, folder, revision="main"):
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        }
        if self.xet:
            import hf_xet

            hashes = hf_xet.hash_files([str(folder / name) for name in files])
            self.stored |= {info.hash: data for info, data in zip(hashes, files.values(), strict=True)}
        return self.commit(repo, files, revision)

    def files(self, repo):
        return self.repos[repo]["main"][1]

    def commit(self, repo, files, revision="main"):
        commit = hashlib.new(
            self.git_hash, repr({name: self.oid(name, data) for name, data in files.items()}).encode()
        ).hexdigest()
        self.repos.setdefault(repo, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit

    def fail(self, pattern, how, times=1):
        """Answer requests like `GET /path` with a status, or with "cut", "corrupt", "short", "whole", "hang", "drop",
        "lose answer" or "limit"."""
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
        if self.server.drops_every and not len(self.server.requests) % self.server.drops_every:
            return "drop"
        for fault in self.server.faults:
            if fault[2] and re.search(fault[0], request):
                fault[2] -= 1
                return fault[1]

    def do_GET(self):
        url = urlsplit(self.path)
        body = self._body()
        self.server.requests.append(request := f"{self.command} {unquote(url.path)}")
        fault = self._fault(request)
        if fault == "hang":
            self.server.hanging.set()
            self.server.release.wait(20)
        if fault in ("hang", "drop"):
            return None
        if fault == "limit":
            return self._send(429, headers={"RateLimit": '"api";r=0;t=200'})
        if isinstance(fault, int):
            echo = json.dumps({"error": f"failed for {self.headers.get('Authorization')}"}).encode()
            return self._send(fault, echo, {"Retry-After": 7} if fault == 429 else {})
        if url.path.startswith("/cdn/"):
            assert "Authorization" not in self.headers
            if url.query != f"Signature={self.server.signature}":
                return self._send(403)
            return self._file(self.server.uploaded[url.path[5:]], {}, fault)
        if self.command in ("POST", "PUT", "DELETE") or "/xet-write-token/" in url.path:
            return self._write(unquote(url.path), body, fault)
        if url.path.startswith("/xet/"):
            return self._xet(*url.path.split("/")[2:], fault=fault)
        if listed := re.fullmatch(r"/api/datasets/(.+)/refs", url.path):
            revisions = self.server.repos[listed[1]].items()
            tags = [{"name": name, "ref": name, "targetCommit": own[0]} for name, own in revisions if name[0] == "v"]
            return self._json({"branches": [], "converts": [], "tags": tags})
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        if not found or found[1] not in self.server.repos:
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = map(unquote, found.groups())
        token = self.server.tokens.get(repo)
        allowed = not token or self.headers.get("Authorization") == f"Bearer {token}"
        if action == "resolve" and not allowed:
            return self._send(403, headers={"X-Error-Code": "GatedRepo"})
        if revision not in self.server.repos[repo]:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.repos[repo][revision]
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self._json({"id": repo, "sha": commit, "private": repo in self.server.private, "siblings": siblings})
        if action == "tree":
            return self._tree(url, files, name, allowed)
        if name not in files:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, headers = files[name], {"X-Repo-Commit": commit, "ETag": f'"{self.server.oid(name, files[name])}"'}
        if self.server.xet and _is_large(name):
            route = f"{self.server.url}/xet/token"
            headers |= {"X-Xet-Hash": self.server.xet_hash(data), "X-Xet-Refresh-Route": route}
        if self.server.signature and _is_large(name):
            self.server.uploaded[oid := self.server.oid(name, data)] = data
            signed = f"http://localhost:{self.server.server_port}/cdn/{oid}?Signature={self.server.signature}"
            return self._send(302, headers=headers | {"Location": signed, "X-Linked-Size": len(data)})
        return self._file(data, headers, fault)

    do_HEAD = do_DELETE = do_POST = do_PUT = do_GET

    def _file(self, data, headers, fault):
        data = _spoiled(data) if fault == "corrupt" else data[:-1] if fault == "short" else data
        if fault != "whole" and (asked := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self._send(206, data[start:stop], headers, fault == "cut")
        return self._send(200, data, headers, fault == "cut")

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = iter(lambda: self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2], b"")
        return b"".join(parts)

    def _json(self, value, headers=None):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})

    def _write(self, path, body, fault):
        server = self.server
        if not server.may_write:
            return self._send(403)
        match path.split("/")[1:]:
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                server.commit(
                    repo := f"{asked['organization']}/{asked['name']}", {".gitattributes": b"*.pt filter=lfs\n"}
                )
                server.private |= {repo} if asked.get("private") or asked.get("visibility") == "private" else set()
                return self._json({"url": f"{server.url}/datasets/{repo}"})
            case ["api", "datasets", _, _, "preupload", _]:
                names = [file["path"] for file in json.loads(body)["files"]]
                modes = [{"path": name, "uploadMode": "lfs" if _is_large(name) else "regular"} for name in names]
                return self._json({"files": [mode | {"shouldIgnore": False} for mode in modes]})
            case ["api", "datasets", _, _, "xet-write-token", _]:
                return self._xet("token", fault=fault)
            case ["api", "datasets", owner, name, "commit", revision]:
                return self._commit(
                    f"{owner}/{name}", revision, [json.loads(line) for line in body.splitlines()], fault
                )
            case ["api", "datasets", owner, name, "tag", tag] if self.command == "DELETE":
                found = server.repos[f"{owner}/{name}"].pop(tag, None)
                return self._json({}) if found else self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
            case ["api", "datasets", owner, name, "tag", revision]:
                revisions, tag = server.repos[f"{owner}/{name}"], json.loads(body)["tag"]
                if tag in revisions:
                    return self._send(409)
                revisions[tag] = revisions[revision]
                return self._json({})
            case ["datasets", _, _, "info", "lfs", "objects", "batch"]:
                wanted = json.loads(body)["objects"]
                return self._json(
                    {"objects": [own | {"actions": {"upload": {"href": f"{server.url}/lfs"}}} for own in wanted]}
                )
            case ["lfs"]:
                server.uploaded[hashlib.sha256(body).hexdigest()] = body
                return self._send(200)
            case ["xet", "v1", "xorbs", _, key]:
                server.xorbs[key] = list(_unpacked(body))
                return self._json({"was_inserted": True})
            case ["xet", "shards"] | ["xet", "v1", "shards"]:
                for data in _files_of_shard(body, server.xorbs):
                    server.uploaded[hashlib.sha256(data).hexdigest()] = data
                return self._json({"result": 1})
        return self._send(404)

    def _commit(self, repo, revision, lines, fault):
        files = dict(self.server.repos[repo][revision][1])
        for kind, value in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile" and files.pop(value["path"], None) is None:
                return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
            if kind == "lfsFile" and len(self.server.uploaded.get(value["oid"], b"")) != value["size"]:
                return self._send(400)
            if kind != "deletedFile":
                files[value["path"]] = (
                    self.server.uploaded[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        self.server.commits.append([(line["key"], line["value"]["path"]) for line in lines[1:]])
        commit = self.server.commit(repo, files, revision)
        return None if fault == "lose answer" else self._json({"commitOid": commit, "commitUrl": self.server.url})

    def _xet(self, *path, fault):
        """A token leads to a file's reconstruction, and that to a signed URL of its chunks."""
        match path:
            case ["token"]:
                access = {"X-Xet-Access-Token": "s3cret", "X-Xet-Token-Expiration": int(time.time()) + 3600}
                said = {"casUrl": f"{self.server.url}/xet", "accessToken": "s3cret", "exp": int(time.time()) + 3600}
                return self._json(said, {"X-Xet-Cas-Url": said["casUrl"], **access})
            case ["v1", "reconstructions", key]:
                return self._reconstruction(key)
            case ["chunks", key]:
                body = b"".join(_chunks(self.server.stored[key]))
                headers = {"Content-Range": f"bytes 0-{len(body) - 1}/{len(body)}"}
                return self._send(206, _spoiled(body) if fault == "corrupt" else body, headers, fault == "cut")
        return self._send(404)

    def _reconstruction(self, key):
        data = self.server.stored[key]
        if int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1]) >= len(data):
            return self._send(416)
        chunks = _chunks(data)
        every = {"start": 0, "end": len(chunks)}
        place = {
            "range": every,
            "url": f"{self.server.url}/xet/chunks/{key}?Signature=s3cret",
            "url_range": {"start": 0, "end": sum(map(len, chunks)) - 1},
        }
        terms = [{"hash": key, "unpacked_length": len(data), "range": every}]
        answer = {"offset_into_first_range": 0, "terms": terms, "fetch_info": {key: [place]}}
        return self._send(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    def _tree(self, url, files, folder, allowed):
        files = {name: data for name, data in files.items() if not folder or name.startswith(f"{folder}/")}
        if not files:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
        start, entries = int(parse_qs(url.query).get("cursor", [0])[0]), []
        for name, data in list(files.items())[start : start + PAGE]:
            entry = {"type": "file", "path": name, "size": len(data), "oid": self.server.oid(name, data)}
            if _is_large(name):
                large = {"oid": entry["oid"] if allowed else MASK, "size": len(data), "pointerSize": 130}
                entry |= {"oid": "0" * 40, "lfs": large}
            entries.append(entry)
        following = f'<{self.server.url}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        self._send(200, json.dumps(entries).encode(), {"Link": following} if start + PAGE < len(files) else {})
