"""Bounded retries of calls to the Hub, and their errors put into our own words.

Nothing that the server says is repeated to the user, so that no token or signed URL can reach a message.
"""

import errno
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from queue import SimpleQueue

from huggingface_hub import constants, errors, get_token
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from rl_prep.core.errors import FolderError, HubError
from rl_prep.core.progress import Advance, warn
from rl_prep.core.tasks import T, tick

WAITS = (0.5, 1, 2, 4)  # seconds before each retry
_LONGEST_WAIT = 60
_RATE_WINDOW = 300  # the Hub counts requests over five minutes
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Unreachable(HubError):
    """The Hub gave no usable answer, as opposed to a refusal."""


class NoRevision(HubError):
    pass


class NoRepo(HubError):
    pass


class WrongBytes(Exception):
    pass


def gated(repo: str) -> HubError:
    return HubError(f"{repo} is gated. Accept its terms on its Hub page, then {_LOG_IN}.")


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cache_error(error: BaseException) -> FolderError | None:
    in_text = re.search(r"\(os error (\d+)\)", str(error))  # hf_xet gives it in no other way
    number = getattr(error, "errno", None) or (int(in_text[1]) if in_text else 0)
    if number not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return None
    return FolderError(
        f"Cannot write to the Hub cache {constants.HF_HUB_CACHE} ({os.strerror(number)}). Make room, or set HF_HOME."
    )


def _refusal(error: BaseException, repo: str, revision: str, verb: str) -> HubError | None:
    if verb == "write" and _status(error) in (401, 403):
        return HubError(
            f"You may not write to {repo}. Check the owner's name, and {_LOG_IN}, with a token that may write."
        )
    if isinstance(error, errors.GatedRepoError):  # before its base class, RepositoryNotFoundError
        return gated(repo)
    if isinstance(error, errors.RevisionNotFoundError):
        return NoRevision(f"{repo} has no revision {revision!r}. Give --revision one of its branches, tags or commits.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return NoRepo(
            f"{repo} was not found: it is no path here and no data set on the Hub. Check the spelling; if it is "
            f"private, {_LOG_IN}."
        )
    if (status := _status(error)) and 400 <= status < 500 and status not in (408, 429):
        return HubError(
            f"The Hub refused a request for {repo} (HTTP {status}). Check the name, and your token with `hf auth "
            "whoami`."
        )
    return None


def _cause(error: BaseException) -> str:
    if isinstance(error, WrongBytes):
        return "wrong checksum"
    if status := _status(error):
        return "the Hub's rate limit" if status == 429 else f"HTTP {status}"
    if in_text := re.search(r"HTTP status \w+ error \((\d{3})", str(error)):
        return f"HTTP {in_text[1]} from the Xet store"
    return "an error of the Xet store" if isinstance(error, RuntimeError) else type(error).__name__


def _asked_wait(error: BaseException) -> float:
    """The seconds that the server asks us to wait, within reason."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    if _status(error) == 429 and (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return min(limit.reset_in_seconds, _RATE_WINDOW) + 1
    asked = headers.get("Retry-After", "")
    return min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0


def stoppable(call: Callable[[Advance], object], abort: Callable[[], None] | None = None) -> None:
    """Run a `call` that blocks on a thread that can be left behind, so that Ctrl-C or a failed job ends it at once.

    It may report its progress from any thread.
    """
    result: Future[object] = Future()
    amounts: SimpleQueue[int] = SimpleQueue()
    stopped = threading.Event()

    def advance(amount: int) -> None:
        if stopped.is_set() and threading.current_thread() is thread:
            raise CancelledError
        amounts.put(amount)

    def run() -> None:
        try:
            result.set_result(call(advance))
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="rl-prep-stoppable", daemon=True)
    thread.start()
    try:
        while not wait([result], 0.1).done:
            tick(sum(amounts.get() for _ in range(amounts.qsize())))
    except BaseException:
        stopped.set()
        if abort:
            abort()
            thread.join(0.5)  # so that it can remove its partial file
        raise
    result.result()


def _pause(seconds: float) -> None:
    stoppable(lambda _: time.sleep(seconds))


def retrying(call: Callable[[], T], what: str, repo: str, revision: str, verb: str = "get") -> T:
    waits, way = iter(WAITS), "from" if verb == "get" else "to"
    while True:
        if constants.is_offline_mode():
            cached = ", and it is not in the cache" * (verb == "get")
            raise Unreachable(f"Cannot {verb} {what}: HF_HUB_OFFLINE is set{cached}. Go online once.")
        try:
            return call()
        except (httpx.HTTPError, OSError, ValueError, KeyError, RuntimeError, WrongBytes) as caught:
            error = (caught.__cause__ if isinstance(caught, errors.LocalEntryNotFoundError) else None) or caught
        tick()  # a download that was stopped on purpose ends here
        if final := _cache_error(error) or _refusal(error, repo, revision, verb):
            raise final
        limited = _status(error) == 429
        advice = f" For a higher limit, {_LOG_IN}." if limited and not get_token() else ""
        if (wait := next(waits, None)) is None:
            raise Unreachable(
                f"Cannot {verb} {what} {way} the Hub ({_cause(error)}, {len(WAITS) + 1} tries). "
                f"{'Wait a few minutes' if limited else 'Check the network'} and run the same command again; finished "
                f"files are kept.{advice}"
            )
        wait = max(wait, _asked_wait(error))
        warn(f"Could not {verb} {what} ({_cause(error)}). Trying again in {wait:g} s.{advice}")
        _pause(wait)
