"""Parquet and Arrow files, as streams of batches of bounded size."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rl_prep.sources.files.limits import BATCH_BYTES, check_expansion


def _coded_text(metadata: pq.FileMetaData) -> list[str]:
    """The text columns to read as codes, since a few long texts on many rows would fill the memory.

    Arrow keeps all of a row group's different values for that, so bulky text such as base64 frames is read plainly.
    """

    def is_coded(number: int) -> bool:
        chunks = [metadata.row_group(group).column(number) for group in range(metadata.num_row_groups)]
        return any(chunk.has_dictionary_page for chunk in chunks) and all(
            chunk.total_uncompressed_size <= max(BATCH_BYTES, 10 * chunk.total_compressed_size) for chunk in chunks
        )

    columns = enumerate(map(metadata.schema.column, range(metadata.num_columns)))
    return [column.path for number, column in columns if column.logical_type.type == "STRING" and is_coded(number)]


def parquet_batches(path: Path, name: str, wanted: Callable[[str], bool], most: int) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(os.fsencode(path)) as source:  # as bytes, because the name need not be UTF-8
        coded = _coded_text(metadata := pq.read_metadata(source))
        # Without a buffer size, Arrow reads a row group's whole column at once, which can be gigabytes of frames.
        file = pq.ParquetFile(source, metadata=metadata, read_dictionary=coded, buffer_size=1 << 20, pre_buffer=False)
        fields = list(filter(wanted, file.schema_arrow.names)) or file.schema_arrow.names[:1]
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
        expanded = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
        check_expansion(name, max(expanded, 8 * file.metadata.num_rows), source.size())
        read = [chunk for chunk in chunks if chunk.path_in_schema.startswith(tuple(fields))]
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in read)
        rows = min(max(BATCH_BYTES * file.metadata.num_rows // max(size, 1), 1), most)
        for number in range(file.num_row_groups):
            yield from file.iter_batches(rows, [number], fields, use_threads=False)


def arrow_batches(path: Path, name: str, most: int) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(os.fsencode(path)) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
        expanded = 0
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            expanded += max(batch.nbytes, 8 * len(batch))
            check_expansion(name, expanded, file.size())
            batch.validate(full=True)  # mapped offsets are otherwise believed
            rows = min(max(BATCH_BYTES * len(batch) // max(batch.nbytes, 1), 1), most)
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))
