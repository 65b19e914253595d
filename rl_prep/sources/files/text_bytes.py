"""The one place where bytes become text."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from rl_prep.core.errors import DataError
from rl_prep.sources.files.limits import BATCH_BYTES, MOST_ROW_BYTES, check_expansion

WESTERN = "cp1252"
_PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", WESTERN]
_MOST_MESS = 0.3  # by the library's measure, Western tables stay below this, and misread Cyrillic ones lie above
_ROW_BYTES = 64  # about what a row takes during a fetch, however short its line is


def _unknown(name: str, problem: str) -> DataError:
    remedy = "Name its encoding, as in --encoding cp1252 for Western or cp1251 for Cyrillic text, or save it as UTF-8."
    return DataError(f"{name} {problem}. {remedy}")


def _encoding(data: bytes, name: str) -> str:
    # Not the library's best reading: by its measure a sign such as ≠ is tidier as three Western letters than in UTF-8.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    found = min(readings, key=lambda reading: reading.encoding == WESTERN, default=None)
    if found is None or (found.encoding == WESTERN and found.chaos > _MOST_MESS):
        raise _unknown(name, "is not plainly UTF-8, UTF-16 or Western Windows text")
    return found.encoding


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise _unknown(name, f"cannot be decoded ({error})") from None


def decode(data: bytes, name: str) -> str:
    with _decoding(name):
        return data.decode(_encoding(data, name)).lstrip("\ufeff")


class TextFile:
    """A text file of any size, packed or not."""

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self._path, self.name, self._stored = path, name, path.stat().st_size
        self._packing = _PACKINGS.get(path.suffix.lower())
        self.is_one_piece = self._stored < 3 * BATCH_BYTES and not self._packing
        self._content = path.read_bytes() if self.is_one_piece else None
        evidence = self._scan()
        self.encoding = encoding or _encoding(evidence, name)

    def _blocks(self) -> Iterator[bytes]:
        import pyarrow as pa

        if self._content is not None:
            yield self._content
            return
        with pa.input_stream(pa.OSFile(os.fsencode(self._path)), self._packing) as stream:  # the name need not be UTF-8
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
