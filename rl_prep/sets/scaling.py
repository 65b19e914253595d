"""`Scaling`, and its file scaling.json."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import StrPath, as_path
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import is_output
from rl_prep.disk.workspace import replacing
from rl_prep.remote.address import Place, as_place
from rl_prep.remote.connect import read_small

SCALING_FILE = "scaling.json"

Values = TypeVar("Values")  # a NumPy array, or a tensor


class Scale(msgspec.Struct, kw_only=True):
    """One column's entry. The numbers are nested lists, in the shape of one row.

    In a padded mix it has only `sources`, so that a reader which does not know those cannot take any numbers for all.
    """

    method: str
    center: Any = msgspec.UNSET
    spread: Any = msgspec.UNSET
    aliases: list[str] = []
    statistics: dict[str, Any] = {}
    # What the numbers are of, so that --scaling can tell whether they fit. Release 0.2 did not write these.
    dimensions: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET  # the components' names, where they have such
    relative: tuple[int, ...] | msgspec.UnsetType = msgspec.UNSET  # for an action, those that are relative
    sources: dict[str, "Scale"] | msgspec.UnsetType = msgspec.UNSET
    width: int | msgspec.UnsetType = msgspec.UNSET  # to which those are filled with zeros, if they are
    number: int | msgspec.UnsetType = msgspec.UNSET  # a source's own, as batches have it

    def __post_init__(self) -> None:
        if self.sources:
            return
        center, spread = self.arrays()
        if center.shape != spread.shape or not (np.isfinite(center) & np.isfinite(spread) & (spread > 0)).all():
            raise ValueError("center and spread must be finite and of one shape, and the spread above 0")

    def arrays(self) -> tuple[Array, Array]:
        return np.array(self.center, np.float64), np.array(self.spread, np.float64)

    @property
    def by_source(self) -> dict[str, "Scale"]:
        """As `EpisodeSet.robots` has them."""
        return self.sources or {"": self}


@dataclass(frozen=True)
class Scaling:
    """The center and the spread of each scaled column. A name is the column's, its role, or the one given to --scale.

    Values are NumPy arrays, or tensors on any device, whose last axes are those of the column. The result is of the
    same kind, and is float32 unless the values were float64.
    """

    columns: Mapping[str, Scale]

    @classmethod
    def load(cls, path: StrPath) -> "Scaling":
        """Read a scaling.json, or the one in a folder, here or at an address."""
        place = as_place("path", path)
        is_folder = place.is_dir() if isinstance(place, Path) else not place.name.endswith(".json")
        if (data := read_small(file := place / SCALING_FILE if is_folder else place)) is None:
            raise FolderError(f"{file} does not exist. Give a dataset that was built with --scale, or its shards.")
        return cls(_parsed(data, file))

    def save(self, path: StrPath) -> Path:
        """Write to a .json file, or else to scaling.json in the folder `path`. Returns the file."""
        path = as_path("path", path)
        file = path if path.suffix == ".json" and not path.is_dir() else path / SCALING_FILE
        if file.parent.is_file():
            raise OptionError(
                f"{file.parent} is a file. Save the scaling in a folder, or under a name ending in .json."
            )
        if is_output(file.parent):
            raise OptionError(f"{file.parent} holds rl-prep's own files. Save the scaling in another folder.")
        with replacing(file) as writer:
            writer.write(self.to_json())
        return file

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self.columns), indent=1) + b"\n"

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def apply(self, name: str, values: Values, source: Any = None) -> Values:
        """(values - center) / spread, as in the batches. A padded mix needs the `source`, and pads the result."""
        floats, center, spread = self._operands(name, values, source)
        scaled, width = _like(floats, (floats - center) / spread), self._scale(name).width
        if not width:
            return cast(Values, scaled)
        shape = *scaled.shape[:-1], width
        padded = np.zeros(shape, scaled.dtype) if isinstance(scaled, np.ndarray) else scaled.new_zeros(shape)
        padded[..., : scaled.shape[-1]] = scaled
        return cast(Values, padded)

    def undo(self, name: str, values: Values, source: Any = None) -> Values:
        """values * spread + center. A padded mix needs the `source`, by name or number, and gives that one's width."""
        floats, center, spread = self._operands(name, values, source)
        return cast(Values, _like(floats, floats * spread + center))

    def _find(self, name: str) -> Scale | None:
        return self.columns.get(name) or next((one for one in self.columns.values() if name in one.aliases), None)

    def _scale(self, name: str) -> Scale:
        if (scale := self._find(name)) is None:
            known = (known for column, one in self.columns.items() for known in (column, *one.aliases))
            raise OptionError(f"{name!r} is not scaled. The scaled names are: {listing(known, 100)}.")
        return scale

    def _of_source(self, name: str, source: Any) -> Scale:
        if not (scale := self._scale(name)).sources:
            return scale
        wanted = source.item() if hasattr(source, "item") and np.shape(source) == () else source
        for own, found in scale.by_source.items():
            if isinstance(wanted, str | int) and wanted in (own, found.number):
                return found
        raise OptionError(
            f"Each source has its own scaling of {name!r}. Give source= one of: "
            f"{listing(map(repr, scale.by_source), 30)}."
        )

    def _operands(self, name: str, values: Any, source: Any) -> tuple[Any, Any, Any]:
        center, spread = self._of_source(name, source).arrays()
        if tuple(np.shape(values))[-1:] == (self._scale(name).width,):
            values = (values if hasattr(values, "new_tensor") else np.asarray(values))[..., : len(center)]
        if (shape := tuple(np.shape(values)))[len(shape) - center.ndim :] != center.shape:
            raise OptionError(
                f"The values have shape {shape}, which must end with the shape of {name!r}, {center.shape}. "
                "Give stacked or joined steps an axis of their own."
            )
        if hasattr(values, "new_tensor"):  # this spares a robot the import of torch
            values = values if values.is_floating_point() and values.element_size() == 8 else values.float()
            return values, values.new_tensor(center), values.new_tensor(spread)
        return np.asarray(values), center, spread


def _like(values: Any, result: Any) -> Any:
    """NumPy computes in float64, as the batches do."""
    if isinstance(values, np.ndarray) and values.dtype != np.float64:
        return result.astype(np.float32)
    return result


def _parsed(data: bytes, file: Place) -> dict[str, Scale]:
    try:
        return msgspec.json.decode(data, type=dict[str, Scale])
    except (msgspec.DecodeError, TypeError) as error:
        raise FolderError(f"{file} is not a scaling file, or is damaged ({error}). Copy it again.") from None


def saved_scaling(folder: Folder) -> Scaling:
    return Scaling(_parsed(folder.map(SCALING_FILE).tobytes(), folder.path / SCALING_FILE))
