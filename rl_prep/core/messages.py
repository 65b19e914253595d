"""Wording of names, counts and sizes for messages."""

import difflib
import math
import re
import shlex
from collections.abc import Callable, Collection, Iterable

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_LOGIN, _QUERY = re.compile(r"(\w://?)[^/\s:]*:[^/\s]*@"), re.compile(r"(\w\w://?[^\s?]*\?)\S*=\S*")


def printable(text: str) -> str:
    """One line, with Hub tokens and an address's secrets hidden. Control characters are spelt out, or a name could
    forge a line."""
    text = _TOKEN.sub("hf_***", _CONTROL.sub(lambda match: repr(match[0])[1:-1], text))
    return _QUERY.sub(r"\1***", _LOGIN.sub(r"\1***@", text)) if ":/" in text else text


def shell_word(text: str) -> str:
    """A name as one word of a suggested command. Pasted into a shell, it gives the name back and runs nothing."""
    if not _CONTROL.search(text):
        return shlex.quote(text)
    data = text.encode(errors="surrogateescape")
    spelt = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\!" else f"\\{byte:03o}" for byte in data)
    return f"$'{''.join(spelt)}'"


def shell_path(path: object) -> str:
    """A path or an address as a `shell_word` that a command takes neither for an option nor for the home folder."""
    text = str(path)
    return shell_word(f"./{text}" if text.startswith(("-", "~")) else text)


def listing(items: Iterable[object], most: int = 8) -> str:
    words = [str(item) for item in items]
    more = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more if words else "none"


def near_matches(name: str, known: Collection[str], most: int = 60) -> str:
    """A sentence that offers the known names, the likeliest first."""
    near = difflib.get_close_matches(name, list(known), 3)
    others = f"Give one of: {listing(known, most)}."
    return f"Did you mean {' or '.join(map(repr, near))}? {others}" if near else others


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def size_option(size: float, rounded: Callable[[float], int] = math.ceil) -> str:
    """A size to give as an option, in two to four digits. It is rounded up, so that it is enough."""
    power = min(max((len(str(int(size))) - 2) // 3, 0), 4)
    return f"{rounded(size / 1000**power)}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def natural(name: str) -> list[tuple[str, int]]:
    """A sort key that puts episode_2 before episode_10."""
    return [(word, int(digits or -1)) for word, digits in re.findall(r"([^0-9]*)([0-9]{0,30})", name)]
