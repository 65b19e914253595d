"""A writer for each source format, and which state it does not record."""

from functools import partial

import writers
from writers_pictures import write_pictures
from writers_rlds import write_rlds
from writers_video import write_video_documents, write_video_tables
from writers_webdataset import write_webdataset
from writers_zarr import write_zarr

FORMATS = {
    "into table": (writers.write_into_table, "first"),
    "table with null first actions": (writers.write_null_first_table, None),
    "table with next columns": (writers.write_next_table, None),
    "episode a row": (writers.write_episode_table, "last"),
    "webdataset": (write_webdataset, "first"),
    "npz": (writers.write_npz, None),
    "crafter": (writers.write_crafter, None),
    "dreamer": (writers.write_dreamer, None),
    "d4rl": (writers.write_d4rl, None),
    "robomimic": (writers.write_robomimic, None),
    "start flags": (partial(writers.write_bounded, spelling="start flags"), "last"),
    "ends in hdf5": (partial(writers.write_bounded, file="buffer.h5"), "last"),
    "imitation": (writers.write_imitation, None),
    "stable-worldmodel": (writers.write_stable_worldmodel, None),
    "maniskill": (writers.write_maniskill, None),
    "minari hdf5": (writers.write_minari, None),
    "minari hdf5 jpeg": (partial(writers.write_minari, jpeg=True), None),
    "minari arrow": (partial(writers.write_minari, storage="arrow"), None),
    "minari parquet jpeg": (partial(writers.write_minari, storage="parquet", jpeg=True), None),
    "lerobot 2.0": (partial(writers.write_lerobot, version="v2.0"), "last"),
    "lerobot 2.1 images": (partial(writers.write_lerobot, version="v2.1", codec=None), "last"),
    "lerobot 3.0": (partial(writers.write_lerobot, codec="av1"), "last"),
    "lerobot 3.0 images": (partial(writers.write_lerobot, codec=None), "last"),
    "rlds": (write_rlds, None),
    "zarr 2": (write_zarr, "last"),
    "zarr 3 zip": (partial(write_zarr, version=3, zip=True), "last"),
    "video with a table": (write_video_tables, None),
    "video with a document": (write_video_documents, None),
    "pictures": (write_pictures, None),
}
UNSTATED = {name: {"alignment": "into"} for name in ("into table", "webdataset")}
