"""A folder as the S3 bucket `lab`, for reading, on loopback. Each answer waits a round trip, and costs little else."""

import asyncio
import re
import sys
from functools import lru_cache
from mmap import PROT_READ, mmap
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from benchmarks.harness import ROUND_TRIP

FOLDER = Path(sys.argv[1])
_STAMP = b'ETag: "1"\r\nLast-Modified: Wed, 01 Jan 2025 00:00:00 GMT\r\n'
_RANGE = re.compile(rb"(?i)\nrange: bytes=(\d+)-(\d*)")


@lru_cache(None)
def content(target):
    path = FOLDER / unquote(target.decode()).partition("?")[0].removeprefix("/lab/")
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        return memoryview(mmap(file.fileno(), 0, prot=PROT_READ))


def listing(target):
    prefix = dict(parse_qsl(target.decode().partition("?")[2])).get("prefix", "")
    items = (
        f"<Contents><Key>{path.relative_to(FOLDER)}</Key><Size>{path.stat().st_size}</Size><ETag>1</ETag>"
        "<LastModified>2025-01-01T00:00:00Z</LastModified></Contents>"
        for path in sorted((FOLDER / prefix).rglob("*"))
        if path.is_file()
    )
    return f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode()


class Connection(asyncio.Protocol):
    sent = 0

    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        *requests, self.received = (self.received + data).split(b"\r\n\r\n")
        for request in requests:
            asyncio.get_running_loop().call_later(ROUND_TRIP, self.answer, request)

    def answer(self, request):
        verb, target, _ = request.split(b" ", 2)
        data = (
            b"%d" % Connection.sent
            if target == b"/sent"
            else listing(target)
            if b"list-type" in target
            else content(target)
        )
        status, headers = b"200 OK" if data is not None else b"404 Not Found", _STAMP
        if data and (asked := _RANGE.search(request)):
            start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
            headers += b"Content-Range: bytes %d-%d/%d\r\n" % (start, stop - 1, len(data))
            status, data = b"206 Partial Content", data[start:stop]
        if target.endswith(b"index.json"):  # Mosaic's forked workers would share this connection, and mix their answers
            headers += b"Connection: close\r\n"
        head = b"HTTP/1.1 %s\r\n%sContent-Length: %d\r\n\r\n" % (status, headers, len(data or b""))
        body = data if data and verb == b"GET" else b""
        Connection.sent += len(body)
        if not self.transport.is_closing():
            self.transport.write(head + body)


async def main():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


asyncio.run(main())
