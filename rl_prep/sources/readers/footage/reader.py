"""The base of the readers of footage, which turns an episode's document into rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.sources.files.tables import as_arrays
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.readers.footage.columns import TASK
from rl_prep.sources.readers.footage.documents import Document
from rl_prep.sources.readers.footage.samples import as_steps
from rl_prep.sources.readers.source import Block, Reader
from rl_prep.sources.roles import KEYS

_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class FootageReader(Reader):
    text: TextOptions = field(default_factory=TextOptions)
    keys: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for each multi-hot column

    def stored_part(self, document: Document) -> Document:
        """Only the layout's columns, under the layout's spellings of their names."""
        spelled = {name: names.first_of([name], [*document.lists, *document.values]) for name in self.layout.shapes}
        return replace(
            document,
            lists={name: document.lists[own] for name, own in spelled.items() if own in document.lists},
            values={name: document.values[own] for name, own in spelled.items() if own in document.values},
        )

    def _with_last_state(self, name: str, values: Array) -> Array:
        """One row more, which holds no data. Its step follows on, and its ids and texts repeat those before."""
        longer: Array = values[np.append(np.arange(len(values)), -1)]
        if longer.dtype.kind in "biuf":
            if name == self.layout.role("step"):
                longer[-1] += 1
            elif not any(name in self.layout.roles.get(role, ()) for role in KEYS):
                longer[-1] = 0
        return longer

    def document_blocks(
        self, document: Document, episode: int | None, frames: int, steps: int, task: int | None
    ) -> Iterator[Block]:
        """A row for each frame, from the stored part of a document. A row beyond `steps` has no action."""
        values = as_arrays(document.values) | ({} if task is None else {TASK: np.array([task])})
        lists = {name: items for name, items in document.lists.items() if len(items)}
        short = frozenset(name for name, items in lists.items() if len(items) < frames)
        for start in range(0, steps, _BLOCK_ROWS):
            stop = start + _BLOCK_ROWS if start + _BLOCK_ROWS < steps else frames
            columns = {name: as_steps(items[start:stop], self.keys.get(name), name) for name, items in lists.items()}
            if stop == frames:
                columns |= {name: self._with_last_state(name, columns[name]) for name in short}
            columns |= {name: value[np.zeros(stop - start, int)] for name, value in values.items()}
            yield Block(stop - start, columns, episode, no_action=np.arange(start, stop) >= steps, padded=short)
