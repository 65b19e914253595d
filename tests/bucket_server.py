"""Object storage on loopback, with faults on demand. It speaks as much of S3, GCS and Azure as their clients use."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

SECRET = "bWFkZS11cC1zM2NyZXQ="
PAGE = 100
_DATE, _ISO_DATE = "Wed, 01 Jan 2025 00:00:00 GMT", "2025-01-01T00:00:00Z"


class BucketServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def settings(self, home):
        """With an endpoint and made-up keys for each client, so that none looks for a cloud's metadata address."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.url,
            "AWS_CONFIG_FILE": f"{home}/aws-config",
            "AWS_SHARED_CREDENTIALS_FILE": f"{home}/aws-credentials",
            "GOOGLE_BASE_URL": self.url,
            "GOOGLE_BEARER_TOKEN": SECRET,
            "AZURE_STORAGE_ENDPOINT": self.url,
            "AZURE_STORAGE_ACCOUNT_NAME": "madeup",
            "AZURE_STORAGE_ACCOUNT_KEY": SECRET,
        }

    def reset(self):
        self.objects, self.metadata, self.parts = {}, {}, {}  # by their keys in the one bucket
        self.requests, self.faults, self.sent, self.logins = [], [], [], set()
        self.drops_every, self.on_request, self._numbers = 0, lambda request: None, count(1)

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def publish(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.objects[f"{prefix}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()

    def files(self, prefix):
        return {
            key.removeprefix(f"{prefix}/"): data for key, data in self.objects.items() if key.startswith(f"{prefix}/")
        }

    def fail(self, pattern, how, times=1):
        """Answer requests like `GET key` with a status, or with "cut", "drop", "hang", "whole" or "no etag"."""
        self.faults.append([pattern, how, times])

    def fault(self, request):
        if self.drops_every and not (number := next(self._numbers)) % self.drops_every:
            return ("drop", "cut", 503, 429)[number // self.drops_every % 4]
        for fault in self.faults:
            if fault[2] > 0 and re.search(fault[0], request):
                fault[2] -= 1
                return fault[1]


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def _xml(tag, *inside, **fields):
    plain = (f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{tag}>{''.join([*inside, *plain])}</{tag}>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def _send(self, status, body=b"", headers=None, cut=False):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        bucket, _, key = unquote(url.path)[1:].partition("/")
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        verb = "LIST" if "list-type" in query or query.get("comp") == "list" else self.command
        server.requests.append(request := f"{verb} {key}")
        server.logins.add(self.headers.get("Authorization"))
        server.on_request(request)
        if (fault := server.fault(request)) in ("drop", "hang"):
            threading.Event().wait(2 * (fault == "hang"))
            self.close_connection = True
        elif isinstance(fault, int):
            self._send(fault, _xml("Error", Code="Made", Message=f"{SECRET} {self.headers.get('Authorization')}"))
        elif bucket != "lab":
            self._send(404, _xml("Error", Code="NoSuchBucket"))
        elif verb == "LIST":
            self._list(query)
        elif verb in ("GET", "HEAD"):
            self._read(key, fault)
        else:
            self._write(key, query, body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _read(self, key, fault):
        if (data := self.server.objects.get(key)) is None:
            return self._send(404, _xml("Error", Code="NoSuchKey"))
        headers = {"Last-Modified": _DATE, **self.server.metadata.get(key, {})}
        headers |= {} if fault == "no etag" else {"ETag": _etag(data)}
        asked = fault != "whole" and re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))) if asked else (0, len(data))
        if asked and start >= stop:
            return self._send(416)
        if self.command == "GET":
            self.server.sent.append((key, start, stop))
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"} if asked else {}
        return self._send(206 if asked else 200, data[start:stop], headers, fault == "cut")

    def _list(self, query):
        after, objects = query.get("continuation-token", query.get("marker", "")), dict(self.server.objects)
        keys = sorted(key for key in objects if key.startswith(query.get("prefix", "")) and key > after)
        page = [(key, len(objects[key]), _etag(objects[key])) for key in keys[:PAGE]]
        more = page[-1][0] if keys[PAGE:] else None
        if "list-type" in query:
            items = (_xml("Contents", Key=key, Size=size, ETag=tag, LastModified=_ISO_DATE) for key, size, tag in page)
            return self._send(
                200, _xml("ListBucketResult", *items, **({"NextContinuationToken": more} if more else {}))
            )
        kind = {"Last-Modified": _DATE, "Content-Type": "application/octet-stream"}
        properties = (
            _xml("Properties", Etag=tag.strip('"'), **kind, **{"Content-Length": size}) for _, size, tag in page
        )
        blobs = (_xml("Blob", own, Name=key) for own, (key, *_) in zip(properties, page, strict=True))
        return self._send(
            200, _xml("EnumerationResults", _xml("Blobs", *blobs), **({"NextMarker": more} if more else {}))
        )

    def _write(self, key, query, body):
        server = self.server
        if own := {name: value for name, value in self.headers.items() if re.match(r"x-\w+-meta-", name)}:
            server.metadata[key] = own
        if self.command == "DELETE" or "delete" in query or query.get("comp") == "batch":
            return self._delete(key, body.decode())
        if "uploads" in query:
            return self._send(200, _xml("InitiateMultipartUploadResult", UploadId="1"))
        if "partNumber" in query:
            server.parts.setdefault(key, {})[int(query["partNumber"])] = body
            return self._send(200, headers={"ETag": _etag(body)})
        if "uploadId" in query:
            server.objects[key] = data = b"".join(part for _, part in sorted(server.parts.pop(key).items()))
            return self._send(200, _xml("CompleteMultipartUploadResult", ETag=_etag(data)))
        server.objects[key] = body
        return self._send(200, headers={"ETag": _etag(body)})

    def _delete(self, key, body):
        in_batch = [unquote(own) for own in re.findall(r"DELETE /lab/(\S+)", body)]
        keys = in_batch or [unescape(own) for own in re.findall("<Key>(.*?)</Key>", body)] or [key]
        for own in keys:
            self.server.objects.pop(own, None)
            self.server.metadata.pop(own, None)
        if in_batch:
            part = (
                "--b\r\nContent-Type: application/http\r\nContent-ID: {}\r\n\r\nHTTP/1.1 202 Accepted\r\nx: y\r\n\r\n"
            )
            answer = "".join(map(part.format, range(len(keys)))) + "--b--\r\n"
            return self._send(202, answer, {"Content-Type": "multipart/mixed; boundary=b"})
        return self._send(200, _xml("DeleteResult", *(_xml("Deleted", Key=own) for own in keys)))
