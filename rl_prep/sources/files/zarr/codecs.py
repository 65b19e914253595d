"""The codecs that zarr may run on a chunk, and what a chunk may expand to. Both are checked before zarr sees it."""

import importlib
import io
import lzma
import struct
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.errors import DataError

_COMPRESSORS = ("blosc", "lz4", "zstd", "gzip", "zlib", "bz2", "lzma")
_CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32")
_LAYOUTS = ("bytes", "transpose")
_FILTERS = ("shuffle", "delta", "fixedscaleoffset", "quantize", "bitround", "packbits", "astype")
_IMAGES = tuple(f"imagecodecs_{name}" for name in ("jpeg2k", "jpegxl", "jpeg", "jpegls", "png", "webp", "avif"))
_JPEG2K_SIZE = b"\xff\x4f\xff\x51"  # the start of the code stream, and of the segment with the image's size


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DataError(
            f"This zarr buffer needs {name}, which cannot be imported ({error}). Install the extra: run "
            '`pip install ".[zarr]"` in a clone of rl-prep, or `pip install "zarr>=3.1" imagecodecs`.'
        ) from error


def codecs_of(metadata: Json) -> list[Json]:
    """In the order in which they encode, each as version 2 spells it: its settings with an `id`."""
    if metadata["zarr_format"] == 2:
        return [codec for codec in (*(metadata.get("filters") or ()), metadata.get("compressor")) if codec]
    named: list[Json] = [{"name": codec} if isinstance(codec, str) else codec for codec in metadata["codecs"]]
    return [codec.get("configuration", {}) | {"id": codec["name"].removeprefix("numcodecs.")} for codec in named]


def is_image(codecs: Sequence[Json]) -> bool:
    return len(codecs) == 1 and codecs[0]["id"] in _IMAGES


def refusal(codecs: Sequence[Json]) -> str | None:
    """Why an array with these codecs is not read."""
    if is_image(codecs):
        return None
    for codec in codecs:
        types = [value for key, value in codec.items() if key.endswith("type") and value]
        known = codec["id"] in (*_COMPRESSORS, *_CHECKSUMS, *_LAYOUTS, *_FILTERS)
        if not known or any(np.dtype(name).kind not in "biuf" for name in types):
            return f"its codec {codec['id']!r} is not on the list of safe ones, which has no pickle or object codec"
    outermost = [codec["id"] for codec in codecs if codec["id"] not in _CHECKSUMS]
    return "it is encoded again after its compression" if set(outermost[:-1]) & set(_COMPRESSORS) else None


def _stream(codec: Json, data: bytes) -> Any:
    import pyarrow as pa

    if codec["id"] == "lzma":
        return lzma.LZMAFile(io.BytesIO(data), format=codec.get("format"), filters=codec.get("filters"))
    return pa.CompressedInputStream(pa.BufferReader(data), codec["id"].replace("zlib", "gzip"))


def _expanded(codec: Json, data: bytes, most: int) -> int:
    """The size that a header claims. A stream has none to rely on, so it is measured, as far as `most`."""
    if codec["id"] == "blosc":
        claimed, _, stored = struct.unpack_from("<III", data.ljust(16, b"\xff"), 4)
        if stored > len(data):
            raise EOFError("the chunk is shorter than its header says")
        return int(claimed)
    if codec["id"] == "lz4":
        return int.from_bytes(data[:4], "little")
    size = 0
    with _stream(codec, data) as stream:
        while size <= most and (piece := stream.read(1 << 20)):
            size += len(piece)
    return size


def check_claim(codecs: Sequence[Json], data: bytes, most: int) -> None:
    for codec in reversed(codecs):
        if codec["id"] in _CHECKSUMS:
            data = bytes(library("numcodecs").get_codec(codec).decode(data))
        elif codec["id"] in _COMPRESSORS:
            if _expanded(codec, data, most) > most:
                raise ValueError("the chunk claims more bytes than its shape holds, so it is corrupt")
            return


def decode_image(codec: Json, data: bytes, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Diffusion Policy and UMI have their own copies of imagecodecs' classes, whose settings matter only to encode."""
    decode = getattr(library("imagecodecs"), f"{codec['id'].removeprefix('imagecodecs_')}_decode")
    squeezed = tuple(size for size in shape if size != 1)
    if codec["id"] == "imagecodecs_jpeg2k":  # this one decodes before it looks at `out`
        width, height, *_, channels = struct.unpack_from(">8IH", data, data.index(_JPEG2K_SIZE) + 8)
        if width * height * channels > prod(shape):
            raise ValueError("the chunk claims more pixels than its shape holds, so it is corrupt")
        pixels: Array = decode(data, planar=channels > 1 and squeezed != (height, width, channels))
    else:
        pixels = decode(data, out=np.empty(squeezed, dtype.newbyteorder("=")))
    if pixels.squeeze().shape != squeezed:
        raise ValueError(f"the chunk holds a picture of shape {pixels.shape}")
    return pixels.astype(dtype, copy=False)
