"""Episodes from Python: a `datasets.Dataset`, or dicts of arrays. They are written out, and read like any files."""

import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing
from rl_prep.disk.system import nearest_existing

OWN_FOLDER = "episodes from Python"


def _split_of(datasets: dict[str, Any], split: str) -> Any:
    if split not in datasets:
        raise OptionError(f"The DatasetDict has no split {split!r}. Give split= one of: {listing(datasets)}.")
    return datasets[split]


def _write_dataset(dataset: Any, folder: Path) -> Path:
    import pyarrow as pa
    from datasets.table import embed_table_storage  # whoever has a Dataset has this

    # An Image column may hold only paths. The Dataset is the caller's own, so they are followed wherever they lead.
    tables = map(embed_table_storage, dataset.with_format("arrow").iter(batch_size=256))
    if (first := next(tables, None)) is None:
        raise DataError("The Dataset has no rows. Check its split and filters.")
    path = folder / "datasets.Dataset"
    with pa.ipc.new_stream(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    return path


def as_array(value: Any) -> Array:
    """Also from tensors, pictures and lists of those. Encoded pictures get zeros added, which decoders skip."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return np.asarray(value.float() if "bfloat16" in str(value.dtype) else value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], bytes):
        return np.array(value).view(np.uint8).reshape(len(value), -1)
    is_nested = isinstance(value, list | tuple) and any(hasattr(item, "detach") for item in value[:1])
    array = np.asarray(list(map(as_array, value)) if is_nested else value)
    return np.asarray(array.tolist()) if array.dtype == object else array


def named_arrays(episode: Mapping[str, Any], where: str, prefix: str = "") -> Iterator[tuple[str, Array]]:
    for key, value in episode.items():
        if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
            value = {part: [step[part] for step in value] for part in value[0]}
        if isinstance(value, Mapping):
            yield from named_arrays(value, where, f"{prefix}{key}/")
            continue
        try:
            array = as_array(value)
        except ValueError:
            array = np.empty(0, object)
        if array.dtype == object:
            raise DataError(
                f"{where}: {prefix}{key} is not numbers or texts of one shape. Convert it, or leave it out."
            )
        yield f"{prefix}{key}", array


def _write_episodes(episodes: Iterable[Any], folder: Path) -> Path:
    (folder := folder / OWN_FOLDER).mkdir()
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Mapping):
            raise OptionError(
                f"Each episode must be a dict of arrays, but item {number} is a {type(episode).__name__}. For several "
                "files, give their folder."
            )
        with zipfile.ZipFile(folder / f"episode_{number}.npz", "w") as archive:
            for name, array in named_arrays(episode, f"Episode {number}"):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    if not any(folder.iterdir()):
        raise DataError("There are no episodes. If they come from a generator, it may have been used up before.")
    return folder


@contextmanager
def on_disk(source: Any, split: str | None, near: Path) -> Iterator[Path]:
    """A path with what `source` holds, in a folder that lasts as long as this context."""
    if isinstance(source, dict) and source and all(hasattr(part, "with_format") for part in source.values()):
        source = _split_of(source, split or "train")
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise OptionError(
            "The source must be a path, a Hub id, a datasets.Dataset or an iterable of dicts of arrays, not a "
            f"{type(source).__name__}. Put a single episode in a list."
        )
    near = nearest_existing(near)
    with tempfile.TemporaryDirectory(prefix=".rl-prep-input-", dir=near) as folder:
        yield (_write_dataset if hasattr(source, "with_format") else _write_episodes)(source, Path(folder))
