"""One list of a `tf.train.Example`, found by skipping the others, so that a camera costs only its own bytes."""

from collections.abc import Iterator
from typing import BinaryIO

_FIRST_FIELD = b"\x0a"  # field 1, with a length: an example's features, an entry of those, and an entry's key


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number


def _first_fields(file: BinaryIO, stop: int) -> Iterator[int]:
    """Where each field 1 ends, with the file at its content. It stops at any other field."""
    while file.tell() < stop and file.read(1) == _FIRST_FIELD:
        if (end := _varint(file) + file.tell()) > stop:
            return
        yield end
        file.seek(end)


def read_entry(file: BinaryIO, length: int, key: str) -> bytes | None:
    """The entry `key` of the example that starts where the file stands.

    None where it is absent, or the example has more in it than TensorFlow writes. Only the parser can judge that.
    """
    stop, wanted, span = file.tell() + length, key.encode(), None
    if next(_first_fields(file, stop), None) != stop:
        return None
    end = file.tell()
    for end in _first_fields(file, stop):
        start = file.tell()
        if (key_end := next(_first_fields(file, end), None)) is None:
            return None
        if key_end - file.tell() == len(wanted) and file.read(len(wanted)) == wanted:
            span = start, end  # of two with one key, the last counts
    if span is None or end != stop:
        return None
    file.seek(span[0])
    return file.read(span[1] - span[0])
