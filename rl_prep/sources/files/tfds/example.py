"""`tf.train.Example`: named lists of byte strings, floats or integers."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array

# Every list is parsed as byte strings. Numbers thus stay packed, and cost nothing until they are asked for.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" } }
message_type { name: "Features"
  field { name: "entries" number: 1 type: TYPE_MESSAGE type_name: ".Entry" label: LABEL_REPEATED } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "strings" number: 1 type: TYPE_MESSAGE type_name: ".strings" oneof_index: 0 }
  field { name: "floats" number: 2 type: TYPE_MESSAGE type_name: ".strings" oneof_index: 0 }
  field { name: "integers" number: 3 type: TYPE_MESSAGE type_name: ".strings" oneof_index: 0 } }
message_type { name: "strings" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "floats" field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "integers" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""
_PIECE_BYTES = 1 << 20
_CONTINUES = 0x80  # set on every byte of a packed integer but its last


@cache
def _messages() -> Any:
    """The classes, in a descriptor pool of their own, so that they cannot clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, message_factory, text_format  # type: ignore[import-untyped]

    return message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])


def _parsed_as(kind: str, message: Any) -> Any:
    return _messages()[kind].FromString(message.SerializeToString())


def _unpacked(packed: Array, total: int, dtype: np.dtype[Any]) -> Array:
    """A piece at a time, because the parser takes 8 bytes even for a pixel."""
    values, start, filled = np.empty(total, dtype), 0, 0
    while start < len(packed):
        stop = min(start + _PIECE_BYTES, len(packed))
        stop += int((packed[stop - 1 : stop + 9] < _CONTINUES).argmax())
        piece = _parsed_as("integers", _messages()["strings"](value=[packed[start:stop].tobytes()])).value
        values[filled : filled + len(piece)] = np.asarray(piece, np.int64)
        start, filled = stop, filled + len(piece)
    return values


class ValueList:
    """One list of an example. Its `kind` is strings, floats or integers, or None where it is null."""

    def __init__(self, feature: Any) -> None:
        self._feature = feature
        self.kind: str | None = feature.WhichOneof("kind")

    @property
    def strings(self) -> Sequence[bytes]:
        strings: Sequence[bytes] = self._feature.strings.value
        return strings

    def _packed(self) -> Array:
        found = getattr(self._feature, kind := self.kind or "integers")
        if not found.value:  # a writer may also give each number a field of its own
            found = _parsed_as("strings", _parsed_as(kind, found))
        return np.frombuffer(b"".join(found.value), np.uint8)

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        if self.kind == "strings":
            return len(self.strings)
        packed = self._packed()
        return len(packed) // 4 if self.kind == "floats" else int(np.count_nonzero(packed < _CONTINUES))

    def numbers(self, dtype: np.dtype[Any]) -> Array:
        packed = self._packed()
        if self.kind == "floats":
            return packed.view("<f4").astype(dtype, copy=False)
        return packed.astype(dtype) if len(self) == len(packed) else _unpacked(packed, len(self), dtype)


def _lists(entries: Iterable[Any]) -> dict[str, ValueList]:
    return {entry.key: values for entry in entries if (values := ValueList(entry.value)).kind}


def parse_example(payload: bytes) -> dict[str, ValueList]:
    return _lists(_messages()["Example"].FromString(payload).features.entries)


def parse_entry(data: bytes) -> dict[str, ValueList]:
    return _lists([_messages()["Entry"].FromString(data)])
