"""Some episodes of an export as one Parquet file."""

import json
from collections.abc import Sequence
from math import prod

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_prep.core.arrays import Array, Json
from rl_prep.core.ranges import spans
from rl_prep.core.tasks import tick
from rl_prep.disk.images import Loss
from rl_prep.disk.specs import Field
from rl_prep.disk.workspace import Workspace
from rl_prep.exporting.fields import is_number
from rl_prep.exporting.pictures import pictures_of
from rl_prep.exporting.request import LABELS, Request
from rl_prep.exporting.table import Table

_FILE_BYTES, _GROUP_BYTES = 1 << 29, 1 << 25  # both before pictures are compressed
_LARGEST_GROUP_BYTES = 1 << 30  # Arrow's offsets have 32 bits
_FEWEST_FILES, _SMALLEST_FILE_BYTES = 32, 1 << 26  # so that all cores have work

_LANGUAGE = pa.list_(
    pa.struct(
        {
            **dict.fromkeys(("role", "content", "style"), pa.string()),
            "timestamp": pa.float32(),
            "camera": pa.string(),
            "tool_calls": pa.list_(pa.string()),
        }
    )
)


def _row_bytes(fields: Sequence[Field]) -> int:
    sizes = {"video": 0, "image": 1}
    return sum(prod(field.shape) * sizes.get(field.dtype, 4) for field in fields)


def file_groups(table: Table, fields: Sequence[Field]) -> list[range]:
    """The episodes of each file."""
    size = _row_bytes(fields)
    return table.groups(size, min(max(len(table) * size // _FEWEST_FILES, _SMALLEST_FILE_BYTES), _FILE_BYTES))


def nested(values: Array, lacking: Array | None = None) -> pa.Array:
    """[n, ...] as lists in lists. Those of a fixed size could not be null in Parquet."""
    if values.ndim == 1:
        return pa.array(values, mask=lacking)
    has_value = np.ones(len(values), bool) if lacking is None else ~lacking
    offsets = pa.array(np.append(0, np.cumsum(has_value)) * values.shape[1], pa.int32())
    items = nested((values if lacking is None else values[has_value]).reshape(-1, *values.shape[2:]))
    return pa.ListArray.from_arrays(offsets, items, mask=None if lacking is None else pa.array(lacking))


def _column(table: Table, field: Field, index: Array, loss: Loss | None) -> pa.Array:
    if field.dtype == "image":
        pictures = pictures_of(table.set.cameras[field.stream], field, table.rows(index), loss)
        parts = pa.array(list(pictures), pa.binary()), pa.nulls(len(index), pa.string())
        return pa.StructArray.from_arrays(parts, ["bytes", "path"])
    if field.dtype == "language":
        episodes, places = np.unique(table.ranges.locate(index)[0], return_inverse=True)
        return pa.array([table.language(field, episode) for episode in episodes.tolist()], _LANGUAGE).take(places)
    values, lacking = table.values(field, index), table.lacks(field, index)
    if field.dtype == "string":
        return pa.array(values, pa.string(), mask=lacking)
    if field.stream == LABELS and values.dtype.kind == "f" and not table.fps:
        lacking = np.asarray(np.isnan(values).reshape(len(values), -1).all(1))
    return nested(values, lacking if lacking.any() else None)


def _feature(field: Field) -> Json:
    """As `datasets` describes a column."""
    feature: Json = {"_type": "Image"} if field.dtype == "image" else {"dtype": field.dtype, "_type": "Value"}
    for _ in field.shape if is_number(field) else ():
        feature = {"feature": feature, "_type": "List"}
    return feature


def write_rows(request: Request, split: str, episodes: range, file: str, space: Workspace) -> dict[str, Loss]:
    """Returns what JPEG changed in each camera. LeRobot streams by episodes, so there each is a row group."""
    table, fields = request.tables[split], [field for field in request.fields if field.dtype != "video"]
    losses = {field.name: Loss() for field in fields if field.dtype == "image" and request.options.codec == "jpeg"}
    features = {field.name: _feature(field) for field in fields if field.dtype != "language"}
    metadata, size = {"huggingface": json.dumps({"info": {"features": features}})}, _row_bytes(fields)
    most = max((_LARGEST_GROUP_BYTES if table.fps else _GROUP_BYTES) // size, 1)
    groups = map(table.index_of, table.groups(size, _GROUP_BYTES, episodes))
    coded = [field.name for field in fields if not (field.shape or field.dtype.startswith("float"))]
    with space.open(file) as sink:
        writer = None
        try:
            for index in (piece for group in groups for piece in np.split(group, range(most, len(group), most))):
                rows = pa.table({own.name: _column(table, own, index, losses.get(own.name)) for own in fields})
                writer = writer or pq.ParquetWriter(sink, rows.schema.with_metadata(metadata), use_dictionary=coded)
                opens = np.isin(index[1:], table.starts[episodes.start : episodes.stop]) & bool(table.fps)
                for start, stop in spans(opens):
                    writer.write_table(rows.slice(start, stop - start), stop - start)
                tick(len(index))
        finally:
            if writer:
                writer.close()
    return losses
