"""Serving the page, to this machine alone and only to whoever has its address.

The token is the first part of the path. A cookie would also go to every other port of this machine.
"""

import errno
import os
import re
import secrets
import socket
import sys
import threading
import webbrowser
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from rl_prep.core.errors import OptionError, RlPrepError
from rl_prep.remote.address import Place
from rl_prep.viewing.answers import as_json, open_answers

_HOST, _USUAL_PORT = "127.0.0.1", 8377
_OWN_NAME = re.compile(rb"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # any port, since a tunnel may have another
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    """Another site can point a name of its own at this machine, and the Host header then shows that name."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        chosen = app
        if scope["type"] != "lifespan":
            given = scope["path"].removeprefix("/").partition("/")[0].encode(errors="replace")
            if not (
                _OWN_NAME.fullmatch(dict(scope["headers"]).get(b"host", b""))
                and secrets.compare_digest(given, token.encode())
            ):
                chosen = PlainTextResponse("Open the whole address that `rl-prep view` printed.", 403)
        await chosen(scope, receive, send)

    return guard


def _refusal(_: Request, error: Exception) -> Response:
    return as_json({"error": "\n".join(error.args) if isinstance(error, RlPrepError) else str(error)}, 400)


def _listening(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOST, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return socket.create_server((_HOST, 0))
        raise OptionError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None


def _has_screen() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    return sys.platform == "darwin" or any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))


def serve(path: Place, port: int | None, opens_browser: bool, announce: Callable[[str, int], None]) -> None:
    """Until Ctrl-C."""
    answers, token, listening = open_answers(path), secrets.token_hex(16), _listening(port)
    url = f"http://{_HOST}:{listening.getsockname()[1]}/{token}/"

    @asynccontextmanager
    async def lifetime(_: Starlette) -> AsyncIterator[None]:
        announce(url, listening.getsockname()[1])
        if opens_browser and _has_screen():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        try:
            yield
        finally:
            answers.close()

    page = StaticFiles(directory=Path(__file__).with_name("page"), html=True)
    routes = [Mount(f"/{token}/api", routes=answers.routes()), Mount(f"/{token}", page)]
    app = Starlette(
        routes=routes, lifespan=lifetime, exception_handlers=dict.fromkeys((RlPrepError, OSError), _refusal)
    )
    settings = uvicorn.Config(
        _guarded(app, token), log_level="warning", headers=[*_HEADERS.items()], ws="none", timeout_graceful_shutdown=1
    )
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listening, suppress(KeyboardInterrupt):
        uvicorn.Server(settings).run([listening])
