"""Shards that zarr wrote, read a chunk at a time."""

import gzip
import struct
from contextlib import closing

import numpy as np
import pytest
import zarr
from episodes import refused
from zarr.codecs import BytesCodec, GzipCodec, ShardingCodec

from rl_prep.core.errors import DataError
from rl_prep.sources.files.zarr.arrays import ZarrArray
from rl_prep.sources.files.zarr.keys import Keys

VALUES = np.arange(1, 41).reshape(10, 4)


def save(folder, values=VALUES, shard=(6, 4), **settings):
    codec = ShardingCodec(chunk_shape=(2, 2), codecs=[BytesCodec(), GzipCodec()], **settings)
    array = zarr.create_array(folder / "a", shape=(10, 4), dtype="i8", chunks=shard, serializer=codec, compressors=None)
    array[:] = values
    return folder / "a/c/0/0"


def read(folder, fills=False):
    """The values, and the chunks that are missing."""
    keys = Keys(lambda key: (folder / key).is_file(), lambda key: (folder / key).open("rb"))
    array = ZarrArray(keys, "a/zarr.json", keys.json("a/zarr.json"), fills)
    with closing(array.chunks):
        return array[:].tolist(), [place for place in array.places(0, 10) if not array.chunks.has(place)]


@pytest.mark.parametrize("shard", [(6, 4), (2, 2), (4, 2)])
@pytest.mark.parametrize("settings", [{}, {"index_location": "start"}, {"index_codecs": [BytesCodec(endian="big")]}])
def test_a_missing_chunk_is_named_or_filled(shard, settings, tmp_path):
    values = VALUES.copy()
    values[2:4, 2:] = 0
    save(tmp_path, values, shard, **settings)
    assert read(tmp_path, fills=True) == (values.tolist(), [(1, 1)])
    with refused(DataError, match=r"\[1, 1\] in the shard a/c/./. is missing.*--fill-missing a"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("entry", "message"), [((10**7, 30), "shorter"), ((0, 2**40), "more"), ((0, 0), "shorter"), ((0, 10**5), "more")]
)
def test_a_false_index_is_refused_even_where_chunks_are_filled(entry, message, tmp_path):
    data = (file := save(tmp_path, index_codecs=[BytesCodec()], index_location="start")).read_bytes()
    file.write_bytes(struct.pack("<QQ", *entry) + data[16:] + bytes(10**5))
    with pytest.raises(DataError, match=rf"\[0, 0\] in the shard a/c/0/0: it is truncated or damaged.*{message}"):
        read(tmp_path, fills=True)


@pytest.mark.parametrize("shard", [(6, 4), (2, 2)])
@pytest.mark.parametrize("size", [0, 10, -1])
def test_a_cut_shard_is_refused_even_where_chunks_are_filled(shard, size, tmp_path):
    file = save(tmp_path, shard=shard)
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(DataError, match=r"Cannot read the chunk \[0, 0\] in the shard a/c/0/0"):
        read(tmp_path, fills=True)


def test_a_chunk_in_a_shard_may_not_expand_beyond_its_shape(tmp_path):
    data = (file := save(tmp_path, index_codecs=[BytesCodec()], index_location="start")).read_bytes()
    packed = gzip.compress(bytes(10**6))
    file.write_bytes(struct.pack("<QQ", len(data), len(packed)) + data[16:] + packed)
    with pytest.raises(DataError, match=r"\[0, 0\] in the shard.*claims more bytes than its shape"):
        read(tmp_path)
