"""The one place where bytes become text."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rl_prep.core.errors import DataError
from rl_prep.sources.files.limits import BATCH_BYTES, MOST_ROW_BYTES, check_expansion

WESTERN = "cp1252"
_PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# Nearly any bytes are valid Windows-1252. These are what other alphabets, or stretches of UTF-8, look like in it.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{3}|[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80"
    rb"|[a-z\xe0-\xff][\xa1-\xac\xaf\xb3\xb8\xb9\xbc-\xbf][a-z\xe0-\xff]"
)
_ROW_BYTES = 64  # about what a row takes during a fetch, however short its line is


def _unknown(name: str, problem: str) -> DataError:
    return DataError(f"{name} {problem}. Name its encoding, as in --encoding cp1251, or save it as UTF-8.")


def _is_utf8(data: bytes) -> bool:
    try:
        codecs.utf_8_decode(data, "strict", len(data) != BATCH_BYTES)  # a full block may end within a letter
    except UnicodeDecodeError:
        return False
    return b"\0" not in data[:4]


def _encoding(data: bytes, name: str) -> str:
    if _is_utf8(data):
        return "utf-8"
    from charset_normalizer import from_bytes

    # A table has too few words to tell legacy code pages apart, and too many signs to pass for prose.
    candidates = _WIDE if b"\0" in data else [WESTERN]
    found = from_bytes(data, cp_isolation=candidates, threshold=100, preemptive_behaviour=False).best()
    if found is None or (found.encoding == WESTERN and _NOT_WESTERN.search(data)):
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
            if not evidence and (b"\0" in block[:4] or not block.isascii()):
                evidence = block
        return evidence

    def pieces(self) -> Iterator[str]:
        """The text in stretches of whole lines, without the marks that joining files leaves at their seams."""
        rest = ""
        with _decoding(self.name):
            for block in codecs.iterdecode(self._blocks(), self.encoding):
                text = rest + block.replace("\ufeff", "")
                cut = 0 if self.is_one_piece else text.rfind("\n") + 1 or text.rfind("\r", 0, -1) + 1
                if len(rest := text[cut:]) > MOST_ROW_BYTES:
                    raise DataError(f"{self.name} has a line beyond the limit of 256 MiB. Save it as Parquet instead.")
                if cut:
                    yield text[:cut]
        if rest := rest.rstrip("\x1a"):
            yield rest if rest.endswith(("\n", "\r")) else rest + "\n"
