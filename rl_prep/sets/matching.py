"""Which streams of the stores in a merge are the same one, and how their components line up."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np

from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.mixes import Own
from rl_prep.core.names import SOURCE, SOURCE_EPISODE, SOURCE_STEP
from rl_prep.core.streams import Stream
from rl_prep.disk.camera import Camera


class _Mismatch(Exception):
    """Why some streams cannot be one."""


@dataclass
class Matching:
    """Each list has an entry for each of the stores, which go by labels."""

    stores: Mapping[str, EpisodeSet]
    rename: Mapping[str, str]
    pad: bool = False
    pad_to: int | None = None
    streams: dict[str, list[str | None]] = field(default_factory=dict)  # as in `MergeSpec`, and so are the next two
    dimensions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    places: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    owns: dict[str, list[Own]] = field(default_factory=dict)  # with `pad`, each store's part of a vector or camera
    roles: dict[str, str] = field(default_factory=dict)
    unmatched: dict[str, str] = field(default_factory=dict)  # with the reason
    needed: list[str] = field(default_factory=list)  # those of them that batches hold unasked

    def match(self, drop: Collection[str]) -> None:
        """Actions, rewards, terminals and lone cameras go together whatever they are called, and others by name."""
        sets = list(self.stores.values())
        free = [[name for name in own.streams if not {name, self._named(name)} & set(drop)] for own in sets]
        for role in ("action", "reward", "terminal"):
            own = [one.roles.get(role) for one in sets]
            own = [name if name in left else None for name, left in zip(own, free, strict=True)]
            if any(own) and (name := self._join(own, free, role)) in self.streams:
                self.roles[role] = name
        for role in ("state", "task") if self.pad else ():
            own = [one.state if role == "state" else one.task.name if one.task else None for one in sets]
            if any(own := [name if name in left else None for name, left in zip(own, free, strict=True)]):
                self._join(own, free, role)
        for is_depth in (False, True):
            cameras = [
                [name for name in left if name in own.cameras and own.cameras[name].is_depth == is_depth]
                for own, left in zip(sets, free, strict=True)
            ]
            is_renamed = self.pad and any(name in self.rename for names in cameras for name in names)
            if (
                any(cameras)
                and all(len(names) == 1 or (self.pad and not names) for names in cameras)
                and not is_renamed
            ):
                self._join([names[0] if names else None for names in cameras], free)
        by_name = [{self._named(name): name for name in left} for left in free]
        for name in dict.fromkeys(name for names in by_name for name in names):
            self._join([names.get(name) for names in by_name], free)

    def _named(self, name: str) -> str:
        return self.rename.get(name, name)

    def _join(self, own: list[str | None], free: list[list[str]], role: str | None = None) -> str:
        name, sets = self._named(next(filter(None, own))), list(self.stores.values())
        for part, left in zip(own, free, strict=True):
            left[:] = [other for other in left if other != part]
        try:
            if name in self.streams or name in (SOURCE, SOURCE_EPISODE):
                raise _Mismatch("the merge has another stream of that name, so keep it with --rename")
            present = {label: part for label, part in zip(self.stores, own, strict=True) if part}
            is_camera = any(part in self.stores[label].cameras for label, part in present.items())
            # A store without terminals inside its episodes has none set, and an unedited one has its own steps.
            has_stand_in = role in ("terminal", "state", "task") or name == SOURCE_STEP or (self.pad and is_camera)
            if not has_stand_in and (lacking := [label for label in self.stores if label not in present]):
                raise _Mismatch(
                    f"missing from {listing(lacking, 3)}" + ", or under a name that needs --rename" * (not role)
                )
            if self.pad:
                self._pad(name, present, role)
            else:
                self._line_up(name, present, role == "action")
            self.streams[name] = own
        except _Mismatch as reason:
            self.unmatched[name] = str(reason)
            if role not in (None, "task") or any(
                part and (part in one.cameras or part == one.state) for part, one in zip(own, sets, strict=True)
            ):
                self.needed.append(name)
        return name

    def _pad(self, name: str, own: Mapping[str, str], role: str | None) -> None:
        """Vectors that do not line up start at place 0."""
        streams = {label: self.stores[label].streams[part] for label, part in own.items()}
        first, is_padded = next(iter(streams.values())), any(own[label] in self.stores[label].padded for label in own)
        are_vectors = all(
            len(stream.shape) < 2 and not stream.texts for stream in streams.values() if not stream.is_camera
        )
        owns = {
            label: Own(1) if stream.is_camera else Own(prod(stream.shape), stream.dimensions)
            for label, stream in streams.items()
        }
        try:
            if not first.is_camera and (is_padded or (role == "state" and are_vectors and len(own) < len(self.stores))):
                raise _Mismatch
            self._line_up(name, own, role == "action")
            if not (first.is_camera or (role in ("action", "state") and are_vectors and first.shape)):
                return
            if united := self.dimensions.get(name):
                owns = dict.fromkeys(own, Own(len(united), united))
        except _Mismatch:
            forms = {_form(stream, role == "action", sized=False): label for label, stream in streams.items()}
            if len(forms) > 1:
                raise _Mismatch(listing(f"{label} has {form}" for form, label in forms.items())) from None
            if first.is_camera or not are_vectors or any(stream.padding.any() for stream in streams.values()):
                raise
        self.owns[name], widest = (
            [owns.get(label, Own(0)) for label in self.stores],
            max(own.width for own in owns.values()),
        )
        if first.is_camera:
            return
        self.widths[name] = self.pad_to if self.pad_to and role in ("action", "state") else widest
        if self.widths[name] < widest:
            label = next(label for label, one in owns.items() if one.width == widest)
            raise OptionError(
                f"--pad-to {self.pad_to} is below the {widest} values of {own[label]!r} in {label}. Give at least that."
            )
        if self.widths[name] > widest:
            self.dimensions.pop(name, None)

    def _line_up(self, name: str, own: Mapping[str, str], is_action: bool) -> None:
        """Components go by their names where stores have such, and else by their places."""
        streams = {label: self.stores[label].streams[part] for label, part in own.items()}
        named = {
            label: tuple(map(self._named, stream.dimensions))
            for label, stream in streams.items()
            if stream.dimensions and len(stream.shape) == 1
        }
        orders = list(dict.fromkeys(named.values()))
        by_name = len(orders) > 1 and len(named) == len(streams)
        forms = {_form(stream, is_action, sized=not by_name): label for label, stream in reversed(streams.items())}
        if len(forms) > 1:
            raise _Mismatch(listing(f"{label} has {form}" for form, label in reversed(forms.items())))
        if len(orders) > 1:
            self.dimensions[name] = united = self._united(own, named)
            self.places[name] = [() if order == united else tuple(map(united.index, order)) for order in named.values()]
            return
        paddings = [stream.padding.astype(np.float64) for stream in streams.values() if not stream.is_camera]
        if not all(np.allclose(padding, paddings[0], rtol=0.02, atol=0.02) for padding in paddings):
            raise _Mismatch("the stores' values for a black frame differ, so different functions made them")
        if orders:
            self.dimensions[name] = orders[0]

    def _united(self, own: Mapping[str, str], named: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
        """The names of all components, in the first store's order where it has them all."""
        everything = tuple(dict.fromkeys(name for order in named.values() for name in order))
        shared = set(everything).intersection(*named.values())
        is_clear = len(named) == len(own) and all(len(set(order)) == len(order) for order in named.values())
        extra = {label: [at for at, name in enumerate(order) if name not in shared] for label, order in named.items()}
        if is_clear and all(_are_keys(self.stores[label], own[label], at) for label, at in extra.items() if at):
            is_kept = everything in named.values() or any("+" in part for part in own.values())
            return everything if is_kept else tuple(sorted(everything))  # as `fetch` orders keys
        orders = {named.get(label): label for label in own}
        found = "; ".join(
            f"{label} has {listing(order, 20) if order else 'no names'}" for order, label in orders.items()
        )
        raise _Mismatch(f"its components differ ({found}). Where two names mean the same, say so with --rename OLD=NEW")


def _form(stream: Stream, is_action: bool, sized: bool) -> str:
    """Streams can be joined where this is equal."""
    if isinstance(stream, Camera):
        return "depth" if stream.is_depth else f"frames of {count(stream.channels, 'channel')}"
    numbers = "numbers" if not is_action else "floats" if stream.dtype.kind == "f" else "integers"
    return ("text" if stream.texts else numbers) + f" of shape {shape_text(stream.shape)}" * sized


def _are_keys(chosen: EpisodeSet, name: str, places: list[int]) -> bool:
    """Whether these components belong to a multi-hot column, so that a store without them never had them set.

    A column that `fetch` joined from several has their names between plus signs, and so have its lone numbers.
    """
    column, parts = chosen.columns[name], name.split("+")
    is_joined = len(parts) > 1 and not any(column.dimensions[at] in parts for at in places)
    may_be_keys = is_joined or column.dtype.kind in "biu"
    return may_be_keys and all(np.isin(values[:, places], (0, 1)).all() for _, values in column_chunks(chosen, name))
