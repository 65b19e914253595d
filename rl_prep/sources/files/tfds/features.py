"""The features.json of TensorFlow Datasets, which says what the lists in a record stand for."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from rl_prep.core import names
from rl_prep.core.arrays import Json

_NUMBERS = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_NOT_KINDS = ("pythonclassname", "description", "valuerange")


@dataclass(frozen=True)
class Feature:
    key: str  # its path, such as steps/observation/image
    kind: str  # numbers, text or image; for anything else, the name that TFDS gives it
    shape: tuple[int, ...] = ()  # of a step's value, or else the episode's; -1 is a length that is not fixed
    dtype: str = "object"
    encoding: str = "none"  # with bytes or zlib, a tensor's raw bytes are one string
    sequences: tuple[int, ...] = ()  # the lengths of the sequences that it is in, from the outermost
    spells_text: bool = False  # whether its integers are to be read as the bytes of a text

    @cached_property
    def stepwise(self) -> bool:
        return self.key.startswith("steps/") and bool(self.sequences)

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        return (*self.sequences[self.stepwise :], *self.shape)

    @cached_property
    def list_key(self) -> str:
        """Where the values are. A sequence in a sequence has its lengths in further lists."""
        return f"{self.key}/ragged_flat_values" if len(self.sequences) > 1 else self.key

    @cached_property
    def list_kind(self) -> str:
        if self.kind != "numbers" or self.encoding != "none":
            return "strings"
        return "floats" if self.dtype.startswith("float") else "integers"

    @cached_property
    def entries(self) -> int | None:
        """How many entries of the list make a row, where that is fixed."""
        shape = self.sequences[self.stepwise :] if self.list_kind == "strings" else self.row_shape
        return None if -1 in shape else prod(shape)

    @cached_property
    def problem(self) -> str | None:
        """Why it cannot be a column or a camera."""
        if self.kind not in ("numbers", "text", "image"):
            return f"a feature of the kind {self.kind!r} is not read"
        if self.kind == "image" and self.dtype not in ("uint8", "uint16"):
            return f"pictures of {self.dtype} are not read"
        if self.kind == "image":
            return None if self.stepwise and self.entries == 1 else "not one picture for each step"
        if self.kind == "text":
            return None if set(self.row_shape) <= {1} else "a list of texts is not a column"
        if self.dtype not in _NUMBERS or self.encoding not in ("none", "bytes", "zlib"):
            return f"{self.dtype} in the encoding {self.encoding!r} is not read"
        return "not numbers of one shape" if self.row_shape.count(-1) > 1 or 0 in self.row_shape else None


def _content(node: Json) -> tuple[str, Json]:
    """A node's kind and its fields. Early versions of TFDS tell the kind only by the name of a class."""
    if "jsonFeature" in node:
        return node["pythonClassName"].rpartition(".")[2].lower(), json.loads(node["jsonFeature"]["json"])
    if "content" in node:
        return node["type"].rpartition(".")[2].lower(), node["content"]
    return next(((names.plain(key), node[key]) for key in node if names.plain(key) not in _NOT_KINDS), ("unknown", {}))


def _length(stated: str | int | None) -> int:
    return -1 if stated is None else max(int(stated), -1)


def _leaf(key: str, kind: str, content: Json) -> Feature:
    if kind == "classlabel":
        return Feature(key, "numbers", dtype="int64")
    if kind not in ("tensor", "scalar", "image"):
        return Feature(key, kind)
    stated = content.get("shape") or {}
    shape = tuple(map(_length, stated.get("dimensions", ()) if isinstance(stated, dict) else stated))
    if kind == "image":
        return Feature(key, kind, shape, content.get("dtype") or "uint8")
    dtype, encoding = str(content["dtype"]).rstrip("_"), (content.get("encoding") or "none").lower()
    if dtype in ("string", "str", "object", "bytes"):
        return Feature(key, "text", shape)
    if encoding == "none" and dtype in ("float64", "bfloat16"):
        dtype = "float32"  # all that the record holds
    return Feature(key, "numbers", shape, dtype, encoding)


def features_of(node: Json, key: str = "") -> Iterator[Feature]:
    """The leaves, in the order of their names. The file's own order is that of a hash table."""
    kind, content = _content(node)
    if kind == "featuresdict":
        for name, child in sorted(content.get("features", content).items()):
            yield from features_of(child, f"{key}/{name}" if key else name)
    elif kind in ("sequence", "dataset"):
        for feature in features_of(content["feature"], key):
            # A length of 0 is left out of the file, and no sequence is declared to be always empty.
            yield replace(feature, sequences=(_length(content.get("length") or None), *feature.sequences))
    elif kind == "optional":
        yield from features_of(content["feature"], key)
    else:
        yield _leaf(key, kind, content)
