"""Reading episodes that are a TFRecord record each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from rl_prep.core.errors import DataError
from rl_prep.core.progress import warn
from rl_prep.sources.files.arrays import Arrays
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tfds.example import parse_entry, parse_example
from rl_prep.sources.files.tfds.features import Feature
from rl_prep.sources.files.tfds.one_list import read_entry
from rl_prep.sources.files.tfds.records import Record
from rl_prep.sources.files.tfds.tfrecord import read_record, seek_payload
from rl_prep.sources.places.root import Root
from rl_prep.sources.readers.arrays import block_rows
from rl_prep.sources.readers.source import Block, Reader, Unit

_FRAMES_AT_ONCE = 64


def _record(file: BinaryIO, offset: int, where: str, only: str | None) -> Record:
    if only:
        length = seek_payload(file, offset, where)
        if (entry := read_entry(file, length, only)) and (lists := parse_entry(entry)):
            return Record(lists, length, where)
    payload = read_record(file, offset, where)
    return Record(parse_example(payload), len(payload), where)


def records(root: Root, unit: Unit, only: str | None = None) -> Iterator[tuple[int, Record]]:
    """Each episode's id and record. A record is emptied when the next is asked for, so that only one is held.

    With `only`, the other lists may be skipped, and so may the CRC. That is for records that were read whole before.
    """
    with reading(unit.name), open(root.path(unit.name), "rb") as file:
        for episode, place in unit.episodes:
            number, offset = place.split("@")
            where = f"{unit.name}, record {number} (episode {episode})"
            with reading(where):
                record = _record(file, int(offset), where, only)
            yield episode, record
            record.lists.clear()


@dataclass(frozen=True)
class RecordEpisodes(Reader):
    features: Mapping[str, Feature]  # by the name of the column or camera

    def _ends_without_action(self, arrays: Arrays, steps: int) -> bool:
        """In RLDS the row with `is_last` holds only an observation. Many sets put a real step there, and reward it."""
        layout = self.layout
        flag, reward = arrays.get("is_last"), arrays.get(layout.role("reward") or "")
        if layout.alignment != "from" or not layout.role("done") or flag is None or not flag[steps - 1 :].any():
            return False
        return reward is None or not np.nan_to_num(reward[steps - 1 :]).any()

    def _check_cameras(self, record: Record, steps: int) -> None:
        for name in self.layout.cameras:
            if not record.has_first(self.features[name]):
                raise DataError(
                    f"{record.where} has no picture in {name!r} at step 0. Leave that episode out with --episodes, or "
                    "choose other cameras with --camera."
                )
            record.check_length(self.features[name], steps)

    def _blocks(self, episode: int, record: Record) -> Iterator[Block]:
        if not (steps := record.steps(self.features.values())):
            warn(f"{record.where} has no steps, and is left out.")
            return
        self._check_cameras(record, steps)
        found = {name: record.array(self.features[name], steps) for name in self.layout.shapes}
        arrays = {name: array for name, array in found.items() if array is not None}
        starts, no_action = np.zeros((2, steps), bool)
        starts[0], no_action[-1] = True, self._ends_without_action(arrays, steps)
        padded = frozenset(name for name in arrays if no_action[-1] and name.startswith(("action", "discount")))
        each = block_rows(list(arrays.values()), steps)
        for start in range(0, steps, each):
            span = slice(start, min(start + each, steps))
            columns = {name: array[span] for name, array in arrays.items()}
            yield Block(span.stop - start, columns, episode, starts[span], no_action[span], padded)

    def blocks(self, unit: Unit) -> Iterator[Block]:
        for episode, record in records(self.root, unit):
            with reading(record.where):
                yield from self._blocks(episode, record)

    def _frames(self, record: Record, feature: Feature) -> Iterator[Any]:
        steps = record.steps(
            [feature] if feature.entries and feature.list_key in record.lists else self.features.values()
        )
        if not steps:
            return
        if (frames := record.array(feature, steps)) is None:
            raise DataError(
                f"{record.where}: the frames of {feature.key} differ in shape. Choose others with --camera."
            )
        each = min(block_rows([frames], steps), _FRAMES_AT_ONCE)
        for start in range(0, steps, each):
            yield from frames[start : start + each]

    def frames(self, unit: Unit, column: str) -> Iterator[Any]:
        feature = self.features[column]
        stands_alone = feature.entries and len(feature.sequences) == 1  # its own list tells the number of steps
        for _, record in records(self.root, unit, feature.list_key if stands_alone else None):
            with reading(record.where):
                yield from self._frames(record, feature)
