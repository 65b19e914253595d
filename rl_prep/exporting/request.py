"""What an export is to hold: its rows and columns, whether its format can hold them, and what that changes."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.mixes import masks
from rl_prep.core.options import parse_sizes
from rl_prep.core.streams import InMemory, Stream
from rl_prep.disk.manifest import StoreManifest
from rl_prep.exporting.fields import ACTION, fields_of, is_picture
from rl_prep.exporting.options import ExportOptions
from rl_prep.exporting.table import Table, one_robot
from rl_prep.recipes.critic import Critic
from rl_prep.recipes.edge_steps import lacks_first_state
from rl_prep.remote.address import Place
from rl_prep.sets.dataset import Dataset, check_finite, open_dataset, split_of
from rl_prep.sets.joining import SAME_RATE, common_rate
from rl_prep.sets.portable import Portable
from rl_prep.sets.store import Store

LABELS, DRAWS = "labels", "times_drawn"
_LONGEST_SECONDS = 2048  # from here on, a float32 time can be further off than LeRobot allows


def _rates(store: Store, recordings: Array) -> list[float | None]:
    """Of the stores that these recordings are from."""
    if store.set.fps or not store.pointers:
        return [store.set.fps]
    having = (parent for parent in store.parents if np.isin(parent.origins.table["recording"], recordings).any())
    return [rate for parent in having for rate in _rates(parent, recordings)]


def _whole_rate(dataset: Dataset, asked: int | None) -> int:
    rates = _rates(dataset.store, dataset.store.origins.of(dataset.set.episodes.ids)["recording"])
    known = sorted({rate for rate in rates if rate})
    if known and not common_rate(known):
        raise DataError(
            f"The episodes have {listing(f'{rate:g}' for rate in known)} steps a second, and LeRobot takes one rate. "
            "Bring the stores to one with `rl-prep edit --fps` and merge them again, or export one source at a time."
        )
    if asked and known and abs(asked - known[0]) >= 1:
        remedy = f"To drop steps, run `rl-prep edit --fps {asked}` first" if asked < known[0] else "Leave it out"
        raise OptionError(f"The store has {known[0]:g} steps a second, and --fps only states a rate. {remedy}.")
    if not asked and None in rates:
        raise DataError("LeRobot needs the steps a second, and the store has no rate. State it, as with --fps 30.")
    nearest = asked or max(round(known[0]), 1)
    if not asked and max(nearest / known[0], known[0] / nearest) > SAME_RATE:
        raise DataError(
            f"LeRobot needs a whole number of steps a second, and the store has {known[0]:g}. To keep every step and "
            f"call the rate {nearest}, add --fps {nearest}."
        )
    return nearest


def _added_columns(dataset: Dataset) -> dict[str, Stream]:
    """What a batch would have besides: a mix's masks, and a critic's labels."""
    chosen, added = dataset.set, {}
    for name, owns in chosen.padded.items():
        if not (table := masks(owns, chosen.streams[name]))[chosen.sources].all():
            added[f"{name}_mask"] = np.zeros((chosen.rows, *table.shape[1:]), bool)
            added[f"{name}_mask"][chosen.episodes.rows().numbers()] = table[chosen.sources].repeat(
                chosen.episodes.lengths, 0
            )
    for split in dataset.splits if isinstance(dataset.recipe, Critic) else ():
        natural, drawn = dataset.natural_samples(split), dataset.samples(split)
        labels = natural.table([LABELS])[LABELS]
        added.setdefault(LABELS, np.full((chosen.rows, *labels.shape[1:]), np.nan, np.float32))
        added[LABELS][natural.locate(np.arange(len(natural)))[1]] = labels
        added[DRAWS] = added.get(DRAWS, 0) + np.bincount(drawn.locate(np.arange(len(drawn)))[1], minlength=chosen.rows)
    return {name: InMemory(name, values) for name, values in added.items()}


def _with_added_columns(dataset: Dataset) -> EpisodeSet:
    chosen, added = dataset.set, _added_columns(dataset)
    free = {name: f"extra.{name}" if name in added else name for name in chosen.columns}
    columns = added | {free[name]: column for name, column in chosen.columns.items()}
    return replace(chosen, columns=columns, roles={role: free[name] for role, name in chosen.roles.items()})


class Request(Portable[ExportOptions]):
    def _open(self, path: Place, options: ExportOptions, contents: str | None) -> None:
        resize = None if options.resize is None else parse_sizes(options.resize)
        dataset = open_dataset(path, contents=contents).narrowed(options)
        self.dataset = dataset = replace(dataset, val_ids=np.intersect1d(dataset.val_ids, dataset.set.episodes.ids))
        self.fit = options.fit or dataset.store.batches.fit
        dataset, self.fps = dataset.resized(resize, options.fit), None
        if len(dataset.val_ids) == len(dataset.set.episodes):
            raise OptionError("Every chosen episode is in validation. Choose some that are in training too.")
        if options.is_lerobot:
            if "action" not in dataset.set.roles:
                raise DataError(
                    "LeRobot's policies need actions, and the store has none. Make them of other columns with "
                    f"`rl-prep edit --select action=NAME`, or use --format parquet. "
                    f"It has: {listing(dataset.set.columns, 40)}."
                )
            chosen, self.fps = one_robot(dataset.set), _whole_rate(dataset, options.fps)
        else:
            chosen = _with_added_columns(dataset)
        self.whole = Table(chosen, self.fps)
        self.tables = {split: Table(split_of(chosen, dataset.val_ids, split), self.fps) for split in dataset.splits}
        if empty := [split for split, table in self.tables.items() if not len(table)]:
            raise DataError(f"The {empty[0]} split has no row that an action follows. Fetch longer episodes.")
        self.fields, self._unfit = fields_of(self.whole, options)

    def check(self) -> None:
        """What takes reading the columns."""
        chosen = self.whole.set
        if self.options.is_lerobot:
            check_finite(chosen, [chosen.state or "", *chosen.roles.values()], "Export", "use --format parquet")

    def _losses(self) -> Iterator[str]:
        every, kept = self.whole.set.episodes, self.whole.episodes
        if dropped := np.setdiff1d(every.ids, kept.ids).tolist():
            yield f"Left out, since they have no action: {count(len(dropped), 'episode')} ({listing(dropped)})."
        last_states = int((kept.stops - kept.starts - self.whole.lengths).sum())
        if last_states:
            yield f"Left out: {count(last_states, 'last state')}, since each of LeRobot's rows needs an action."
        if first_steps := int(np.count_nonzero(lacks_first_state(kept))):
            yield (
                f"Left out: the action and the reward that led into the first row of {count(first_steps, 'episode')}, "
                "since the state before them is not recorded."
            )
        if self._unfit:
            yield f"Left out, since the format has no type for their shapes: {listing(self._unfit)}."

    def changes(self) -> Iterator[str]:
        """Each way in which the export differs from its input, but for a codec's error."""
        dataset, chosen = self.dataset, self.whole.set
        yield from self._losses()
        for name, camera in chosen.colour_cameras.items():
            if camera.channels != 3:
                pictures = [field.name for field in self.fields if is_picture(field) and field.stream == name]
                yield f"{name!r} has {count(camera.channels, 'channel')}, and becomes RGB as {listing(pictures)}."
        if self.fps and chosen.fps not in (None, self.fps):
            yield f"The rate of {chosen.fps:g} steps a second is written as {self.fps}."
        if not isinstance(dataset.folder.manifest, StoreManifest):
            has_labels = isinstance(dataset.recipe, Critic) and not self.options.is_lerobot
            unused = ["scaling"] * bool(dataset.recipe.scale) + ["choice of samples"] * (not has_labels)
            unused += ["labels"] * (isinstance(dataset.recipe, Critic) and not has_labels)
            if unused:
                yield f"Each row is there once, with the store's values. Not kept of the recipe: its {listing(unused)}."

    def warnings(self) -> Iterator[str]:
        """What will keep LeRobot's policies from training on it."""
        chosen, action = self.whole.set, next((field for field in self.fields if field.name == ACTION), None)
        if not (self.fps and action):
            return
        if np.dtype(action.dtype).kind != "f":
            yield f"The actions are {action.dtype}, and stay so. LeRobot's policies are for continuous ones."
        elif prod(action.shape) == 1 and not self.options.link:
            yield "LeRobot's reader drops the axis of a one-value action, which policies need. `--link` keeps it."
        if not chosen.state:
            yield "There is no main state, which most policies need. `rl-prep edit --select state=NAME` makes one."
        if not chosen.task:
            yield "The task's text is empty. For a policy that reads it, add some with `rl-prep edit --tasks`."
        if self.whole.lengths.max() > _LONGEST_SECONDS * self.fps and self.options.has_video and not self.options.link:
            yield "LeRobot's times are too coarse for episodes of over 34 minutes. Train with `--tolerance_s=0.001`."
