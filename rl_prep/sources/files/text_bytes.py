"""The one place where bytes become text."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path

from charset_normalizer import from_bytes

from rl_prep.core.errors import DataError
from rl_prep.sources.files.limits import BATCH_BYTES, MOST_ROW_BYTES, check_expansion

WESTERN = "cp1252"
_PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", WESTERN]
_BYTE_ORDER_MARK = re.compile(rb"\xff\xfe(\0\0)?|(\0\0)?\xfe\xff")
_STRETCH = re.compile(rb"[\x80-\xff].{0,65536}[\x80-\xff]*", re.DOTALL)  # it never ends within a letter
_PHRASE = re.compile(rb"[A-Za-z \x80-\xff]+")
_MULTIBYTE = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")
_GAP = b" " * 8  # keeps a lone sign, as in 25 °C, from counting as a mess
_ROW_BYTES = 64  # about what a row takes during a fetch, however short its line is


def _unknown(name: str, problem: str) -> DataError:
    return DataError(f"{name} {problem}. Name its encoding, as in --encoding cp1251, or save it as UTF-8.")


def _sample(data: bytes) -> tuple[bytes, bytes]:
    """The bytes that tell the encoding: those that must read as prose, and those that only have to decode.

    Numbers, JSON and base64 are left out, since they are no prose in any encoding. Multibyte characters are not
    judged, since a sign such as ≠ looks more like prose when it is misread as three Western letters.
    """
    if mark := _BYTE_ORDER_MARK.match(data):
        return mark[0], b""
    if data.isascii() or not (stretch := _STRETCH.search(data)):
        return b"", b""
    found = _PHRASE.findall(data, max(stretch.start() - 64, 0), stretch.end())
    phrases = [phrase for phrase in dict.fromkeys(found) if not phrase.isascii()]
    return _GAP.join(filterfalse(_MULTIBYTE.search, phrases)) + _GAP, b" ".join(filter(_MULTIBYTE.search, phrases))


def _encoding(data: bytes, name: str) -> str:
    prose, rest = _sample(data)
    found = from_bytes(
        prose + rest, steps=1, chunk_size=len(prose), cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if found is None:
        raise _unknown(name, "is not plainly UTF-8, UTF-16 or Western Windows text")
    return found.encoding


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise _unknown(name, f"cannot be decoded ({error})") from None


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    with _decoding(name):
        return data.decode(encoding or _encoding(data, name)).lstrip("\ufeff")


class TextFile:
    """A text file of any size, packed or not."""

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self._path, self.name, self._stored = path, name, path.stat().st_size
        self.is_one_piece = self._stored < 3 * BATCH_BYTES and path.suffix not in _PACKINGS
        self._content = path.read_bytes() if self.is_one_piece else None
        evidence = self._scan() if self._content is None else self._content
        self.encoding = encoding or _encoding(evidence, name)

    def _blocks(self) -> Iterator[bytes]:
        import pyarrow as pa

        if self._content is not None:
            yield self._content
            return
        packing = _PACKINGS.get(self._path.suffix)
        with pa.input_stream(pa.OSFile(os.fsencode(self._path)), packing) as stream:  # the name need not be UTF-8
            yield from iter(lambda: stream.read(BATCH_BYTES), b"")

    def _scan(self) -> bytes:
        """Check the unpacked size before anything is parsed, and give the first block that is not plain ASCII."""
        evidence, size, lines = b"", 0, 0
        for block in self._blocks():
            size, lines = size + len(block), lines + (block.count(b"\n") or block.count(b"\r"))
            check_expansion(self.name, max(size, _ROW_BYTES * lines), self._stored)
            if not evidence and not block.isascii():
                evidence = block
            elif not evidence[-1:].isascii():  # the block may have ended within a letter
                evidence += re.split(rb"(?<=[\0-\x7f])", block, maxsplit=1)[0]
        return evidence

    def pieces(self) -> Iterator[str]:
        """The text in stretches of whole lines, without the marks that joining files leaves at their seams."""
        rest = ""
        with _decoding(self.name):
            for block in codecs.iterdecode(self._blocks(), self.encoding):
                if "\0" in block[:4]:
                    raise _unknown(self.name, "holds NUL characters, as UTF-16 without a byte order mark does")
                text = rest + block.replace("\ufeff", "")
                cut = 0 if self.is_one_piece else text.rfind("\n") + 1 or text.rfind("\r", 0, -1) + 1
                if len(rest := text[cut:]) > MOST_ROW_BYTES:
                    raise DataError(f"{self.name} has a line beyond the limit of 256 MiB. Save it as Parquet instead.")
                if cut:
                    yield text[:cut]
        if rest := rest.rstrip("\x1a"):
            yield rest if rest.endswith(("\n", "\r")) else rest + "\n"
