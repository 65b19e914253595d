"""One episode from Python as a store's rows. Its arrays get their roles, and its cameras are found, as in `fetch`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.disk import images
from rl_prep.disk.journal import frame_shapes
from rl_prep.disk.specs import CameraSpec, ColumnSpec, StoreSpec
from rl_prep.ingest.texts import too_much_text
from rl_prep.sources.files.frames import as_frame, encoded, is_camera
from rl_prep.sources.formats.groups import short_names
from rl_prep.sources.places.in_memory import named_arrays
from rl_prep.sources.roles import FLAGS, usual_roles

_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}  # a Python number may become one of a later kind
_KEPT = "The store is as it was."


@dataclass(frozen=True)
class Rows:
    streams: list[Array]  # the columns, then the cameras, as they are stored
    texts: list[tuple[str, str]]  # those that are new, each with its column
    terminal: bool
    has_filler: bool
    num_actions: int


def _plain_names(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Those of the values that are Python's own numbers, or lists of them, and so have no type."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _plain_names(value, f"{prefix}{key}/")
        while isinstance(value, list | tuple) and value:
            value = value[0]
        if type(value) in (bool, int, float):
            yield f"{prefix}{key}"


def _frames(name: str, values: Array, channels: int = 3) -> Array:
    """uint8 [N, C, H, W]. Image files are decoded."""

    def frame(value: Array) -> Array:
        data, value = encoded(value), np.asarray(value)
        if data:
            return images.decode(data, channels)[..., :channels].transpose(2, 0, 1)
        if value.dtype.kind == "f":
            raise images.BadFrame(f"it is {value.dtype}, and not uint8")
        return np.asarray(as_frame(value, _no_path))

    try:
        return np.stack(list(map(frame, values)))
    except (images.BadFrame, ValueError) as problem:
        raise DataError(f"A frame of {name!r} cannot be stored: {problem}. {_KEPT}") from None


def _no_path(path: str) -> bytes:
    raise images.BadFrame("it is a file's name. Give its pixels or its bytes")


class Episode:
    """Without actions and rewards, as with frames alone, each row counts as a step."""

    def __init__(self, values: Mapping[str, Any], terminal: bool | None, store: StoreSpec | None) -> None:
        if not isinstance(values, Mapping) or not values:
            raise OptionError(f"An episode is a dict of arrays, not {values!r:.60}.")
        self.arrays, self._plain = dict(named_arrays(values, "The episode")), set(_plain_names(values))
        if store:  # Minari and robomimic keep the parts of an observation under their own keys
            known = set(store.names)
            short = dict(zip(self.arrays, short_names(self.arrays), strict=False))
            self.arrays = {short[name] if short[name] in known else name: own for name, own in self.arrays.items()}
        usual = {role: own[0] for role, own in usual_roles(self.arrays).items()}
        self.flags = {usual[role]: role for role in FLAGS if role in usual}
        self.roles: dict[str, str] = (
            dict(store.roles) if store else {role: usual[role] for role in ("action", "reward") if role in usual}
        )
        self.arrays = {name: self._plainer(name, array) for name, array in self.arrays.items()}
        self._count_rows()
        self.terminal = self._ending(terminal)

    def _plainer(self, name: str, array: Array) -> Array:
        """A reward, a flag and a lone integer action have no axis of their own."""
        if array.dtype.kind in _KINDS:
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
        is_single = name in self.flags or name == self.roles.get("reward")
        if name in self.roles.values() or name in self.flags:
            if array.dtype.kind not in _KINDS or (is_single and prod(array.shape[1:]) != 1):
                raise DataError(f"{name!r} must have {'one number' if is_single else 'numbers'} for each step. {_KEPT}")
            if array.ndim and (is_single or (array.dtype.kind != "f" and array.shape[1:] == (1,))):
                return array.reshape(-1)
        return array

    def _count_rows(self) -> None:
        lengths = {name: len(array) for name, array in self.arrays.items() if array.ndim}
        acting = [lengths[name] for role in ("action", "reward") if (name := self.roles.get(role)) in lengths]
        self.has_filler, self.rows = bool(acting), acting[0] + 1 if acting else max(lengths.values(), default=0)
        self.steps = self.rows - self.has_filler
        if not self.steps:
            raise DataError(f"The episode has no step. {_KEPT}")
        if self.rows not in lengths.values():
            found = listing(f"{name} {length:,}" for name, length in lengths.items())
            raise DataError(
                f"The episode has {count(self.steps, 'step')}, so it needs {self.rows:,} observations, from the one "
                f"after the reset to the last. Its arrays have: {found}. {_KEPT}"
            )

    def _ending(self, terminal: bool | None) -> bool:
        ends = {}
        for name, role in self.flags.items():
            flags = self.arrays[name].reshape(-1).astype(bool)
            if name != self.roles.get("terminal") and flags[: min(len(flags), self.steps) - 1].any():
                raise DataError(
                    f"{name!r} is set at step {flags.argmax()}, before the episode's end. "
                    f"Add one episode at a time. {_KEPT}"
                )
            ends[role] = bool(flags[min(len(flags), self.steps) - 1 :].any())
        told = ends.get("terminal")
        if told is None and len(ends) == 2:
            told = ends["done"] and not ends["truncated"]
        if None not in (told, terminal) and told != bool(terminal):
            raise DataError(f"terminal={terminal} goes against the episode's {listing(self.flags)}. Leave it out.")
        if told is None and terminal is None and ends.get("done"):
            raise OptionError(
                f"{next(iter(self.flags))!r} does not say whether the task ended or time ran out. "
                "Add terminal=True or terminal=False."
            )
        return bool(told or terminal)

    def new_store(self, fps: float | None) -> StoreSpec:
        """An empty one, for episodes like this."""
        columns, cameras = [], []
        for name, array in self.arrays.items():
            if array.ndim > 1 and name not in self.roles.values() and is_camera(name, array[:1]):
                channels, *size = _frames(name, array[:1]).shape[1:]
                cameras.append(CameraSpec(name=name, channels=channels, sizes=[(size[0], size[1])], rows="", files=[]))
                continue
            is_text, is_whole = array.dtype.kind in "US", array.dtype.kind in "biu"
            if not is_text and array.dtype.kind not in _KINDS:
                raise DataError(
                    f"{name!r} is {array.dtype}, and neither numbers nor text. Convert it, or leave it out."
                )
            # A first episode's rewards may well all be whole, and its texts get their codes when they are stored.
            dtype = "<i4" if is_text else "<f8" if is_whole and name == self.roles.get("reward") else array.dtype.str
            filler = self.has_filler and (name in self.flags or array.shape[:1] == (self.steps,))
            texts = (_texts(array.reshape(-1)[:1])[0],) if is_text else ()
            columns.append(
                ColumnSpec(name=name, dtype=dtype, shape=array.shape[1:], filler=filler, texts=texts, files=[])
            )
        return StoreSpec(
            episodes=0,
            rows=0,
            alignment="from",
            num_actions=None,
            roles=self.roles,
            columns=columns,
            cameras=cameras,
            fps=fps,
            aligned_by="format",
        )

    def _check_names(self, store: StoreSpec, flags: Mapping[str, str]) -> None:
        """End flags only say how the episode ends, so either side may lack them."""
        known = store.names
        missing = [name for name in known if name not in self.arrays and name not in flags]
        extra = [name for name in self.arrays if name not in known and name not in self.flags]
        if missing or extra:
            problems = [f"lacks {listing(map(repr, missing))}"] * bool(missing)
            problems += [f"has {listing(map(repr, extra))}, which the store lacks"] * bool(extra)
            raise DataError(
                f"The episode {' and '.join(problems)}. Give it the store's arrays, or record into another store and "
                f"merge the two. {_KEPT}"
            )

    def _typed(self, column: ColumnSpec, values: Array) -> Array:
        dtype, name = np.dtype(column.dtype), column.name
        is_reward, is_plain = name == self.roles.get("reward"), name in self._plain
        may_widen = is_plain and _KINDS.get(values.dtype.kind, 9) <= _KINDS[dtype.kind]
        may_cast = may_widen or name in self.flags or (is_reward and (is_plain or values.dtype.kind in "biu"))
        with np.errstate(over="ignore", invalid="ignore"):
            typed = values.astype(dtype, copy=False) if may_cast else values
        if typed.dtype != dtype or (dtype.kind != "f" and not np.array_equal(typed, values)):
            held = "text" if values.dtype.kind in "US" else values.dtype
            raise DataError(f"{name!r} is {held}, but the store has {dtype}. Convert it. {_KEPT}")
        if is_reward and not (finite := np.isfinite(typed)).all():
            raise DataError(f"The reward {name!r} is NaN or infinite at step {finite.argmin()}. {_KEPT}")
        return typed

    def _in_rows(self, name: str, values: Array, shape: tuple[int, ...], filler: bool, alignment: str) -> Array:
        """A lone value goes on every row, and a step's beside its action."""
        acts = name in (self.roles.get("action"), self.roles.get("reward"))
        if not values.ndim and not shape and not acts:
            return np.full(self.rows, values)
        lengths = [self.steps] if acts else [self.rows, *[self.steps] * filler]
        if values.shape[1:] != shape or not values.ndim:
            raise DataError(
                f"A row of {name!r} has the shape {shape_text(values.shape[1:])}, but in the store "
                f"{shape_text(shape)}. {_KEPT}"
            )
        if len(values) not in lengths:
            raise DataError(
                f"{name!r} has {count(len(values), 'row')}, but an episode of {count(self.steps, 'step')} needs "
                f"{lengths[0]:,}, one for each {'step' if acts else 'observation'}. {_KEPT}"
            )
        zeros = np.zeros((self.rows - len(values), *shape), values.dtype)
        return np.concatenate([zeros, values] if alignment == "into" else [values, zeros])

    def _flag(self, column: ColumnSpec, role: str) -> Array:
        """For an end flag that the episode lacks, or has only once."""
        flags = np.zeros((self.steps if column.filler else self.rows, *column.shape), column.dtype)
        flags[-1] = role == "done" or self.terminal == (role == "terminal")
        return flags

    def as_rows(self, store: StoreSpec, codes: Mapping[str, Mapping[str, int]]) -> Rows:
        """`codes` has the number of each text that the store knows, by column."""
        usual = usual_roles([column.name for column in store.columns])
        flags = {usual[role][0]: role for role in FLAGS if role in usual}
        self._check_names(store, flags)
        streams, texts, state = [], [], store.state or names.main_state([own.name for own in store.columns])
        for column in store.columns:
            name, values = column.name, self.arrays.get(column.name, np.array(0))
            if name in flags and not values.ndim:
                values = self._flag(column, flags[name])
            elif column.texts and values.dtype.kind in "US":
                values, new = _coded(name, values, codes[name], column.dtype)
                texts += [(name, text) for text in new]
            elif column.texts:
                raise DataError(f"{name!r} is {values.dtype}, but the store has text. Give the texts. {_KEPT}")
            else:
                values = self._typed(column, values)
            is_observed = name == state and not store.episodes
            streams.append(
                self._in_rows(name, values, column.shape, column.filler and not is_observed, store.alignment)
            )
        for camera, shape in zip(store.cameras, frame_shapes(store), strict=True):
            frames = _frames(camera.name, np.atleast_1d(self.arrays[camera.name]), camera.channels)
            streams.append(self._in_rows(camera.name, frames, shape, False, store.alignment))
        action = next((own for own in store.columns if own.name == store.roles.get("action")), None)
        is_counted = action is not None and np.dtype(action.dtype).kind in "biu"
        num_actions = max(int(self.arrays[store.roles["action"]].max()), 0) + 1 if is_counted else 0
        return Rows(streams, texts, self.terminal, self.has_filler, num_actions)


def _texts(values: Array) -> list[str]:
    texts: list[str] = (np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values).tolist()
    return texts


def _coded(name: str, values: Array, codes: Mapping[str, int], dtype: str) -> tuple[Array, list[str]]:
    """The numbers, and the texts that get new ones."""
    texts = _texts(values.reshape(-1))
    new = {text: code for code, text in enumerate(dict.fromkeys(own for own in texts if own not in codes), len(codes))}
    if new and (problem := too_much_text([*codes, *new], name)):
        raise DataError(f"Cannot store {name!r}: {problem}. {_KEPT}")
    numbers = [new[text] if text in new else codes[text] for text in texts]
    return np.array(numbers, dtype).reshape(values.shape), list(new)
