"""TFRecord files. A record is a 64-bit length, its masked CRC-32C, the payload, and the payload's masked CRC-32C."""

import os
import struct
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import BinaryIO

from rl_prep.core.errors import DataError
from rl_prep.core.messages import size_text

MOST_RECORD_BYTES = 2**31 - 1  # no protocol buffer is larger

_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")


def _masked_crc(data: bytes) -> int:
    import google_crc32c

    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _fault(where: str, problem: str) -> DataError:
    return DataError(f"{where} {problem}. Get the file again, or leave it out with --ignore.")


def seek_payload(file: BinaryIO, offset: int, where: str) -> int:
    """The checked length of the record at `offset`. The file is left at its payload."""
    room = os.fstat(file.fileno()).st_size - offset - _HEAD.size - _TAIL.size
    if room < 0:
        raise _fault(where, "is truncated: the file ends in its header")
    file.seek(offset)
    length, crc = _HEAD.unpack(head := file.read(_HEAD.size))
    if crc != _masked_crc(head[:8]):
        raise _fault(where, f"is damaged: its length, {size_text(length)}, fails the CRC check")
    if length > MOST_RECORD_BYTES:
        raise _fault(where, f"claims a length of {size_text(length)}, beyond the limit of 2 GiB a record")
    if length > room:
        raise _fault(where, f"is truncated: it claims a length of {length:,} bytes, and the file has {room:,} left")
    return int(length)


def record_offsets(path: Path, name: str) -> Iterator[int]:
    """Where each record starts, from the headers alone."""
    offset, size = 0, path.stat().st_size
    with open(path, "rb", buffering=_HEAD.size) as file:
        for number in count(1):
            if offset == size:
                return
            length = seek_payload(file, offset, f"{name}, record {number}")
            yield offset
            offset += _HEAD.size + length + _TAIL.size


def read_record(file: BinaryIO, offset: int, where: str) -> bytes:
    payload = file.read(seek_payload(file, offset, where))
    if file.read(_TAIL.size) != _TAIL.pack(_masked_crc(payload)):
        raise _fault(where, "is damaged: its data fails the CRC check")
    return payload
