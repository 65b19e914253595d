"""Choosing which columns of the tables beside footage are stored, and what each is for."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from rl_prep.core import names
from rl_prep.core.messages import listing, shell_word
from rl_prep.core.progress import note, warn
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.readers.choose_layout import choose_layout
from rl_prep.sources.readers.footage.samples import ColumnSamples, as_steps
from rl_prep.sources.readers.layout import Layout
from rl_prep.sources.roles import usual_roles

TASK = "task_index"


def find_roles(columns: Collection[str], options: FetchOptions) -> dict[str, tuple[str, ...]]:
    given = {
        role: tuple(found for name in chosen if (found := names.match(name, columns)))
        for role, chosen in options.roles.items()
    }
    return {role: found for role, found in (usual_roles(columns) | given).items() if found}


class ChosenColumns:
    """The columns to store. `unfit` are the lists that lack an entry for each step, and `tasks` the episodes' texts."""

    def __init__(
        self, samples: ColumnSamples, unfit: Collection[str], tasks: Iterable[str], options: FetchOptions
    ) -> None:
        self._samples, self._options, self._kept = samples, options, dict(samples.lists)
        self._drop(sorted(unfit), "not one entry for each step")
        self._add_values()
        self._drop_unusable()
        self.keys = {name: order for name in self._kept if (order := samples.key_order(name))}
        self._sample = {name: as_steps(each.rows, self.keys.get(name), name) for name, each in self._kept.items()}
        cameras = [name for name, rows in self._sample.items() if is_camera(name, rows)]
        self._drop(cameras, "the cameras are the files beside the table", warning=True)
        self.texts = self._task_texts(sorted(set(tasks)))
        self.task_codes = {text: code for code, text in enumerate(self.texts.get(TASK, ()))}

    def _drop(self, left: list[str], reason: str, warning: bool | None = None) -> None:
        leave_out("array", [name for name in left if self._kept.pop(name, None)], reason, warning)

    def _task_texts(self, tasks: list[str]) -> dict[str, list[str]]:
        if any(tasks) and TASK in self._kept:
            warn(f"Leaving out the episodes' texts, since the tables have a {TASK!r} of their own.")
            return {}
        return {TASK: tasks} if any(tasks) else {}

    def _add_values(self) -> None:
        """A document's single values are repeated on each row, but not a total such as its reward."""
        text = TextOptions.of(self._options)
        values = {name: each for name, each in self._samples.values.items() if name not in self._kept}
        totals = [name for name in values if text.role(name) not in (None, "episode")]
        paths = [name for name in values if name.lower().endswith("path")]
        self._kept |= values
        self._drop(totals, "one value for a whole episode, where each step would need its own")
        self._drop(paths, "it only names another file", warning=False)

    def _drop_unusable(self) -> None:
        """A column that has a role stays even so, since `ingest` then names the file that is at fault."""
        self._drop([name for name, each in self._kept.items() if each.is_empty], "it is always empty")
        needed = {name for found in find_roles(self._kept, self._options).values() for name in found}
        optional = {
            name: each for name, each in self._kept.items() if name not in (*needed, names.main_state(self._kept))
        }
        most = max((each.tables for each in self._kept.values()), default=0)
        self._drop(
            [name for name, each in optional.items() if each.tables < most], "it is missing from some files", True
        )
        ragged = [name for name, each in optional.items() if len(each.lengths) > 1 and not each.key_order]
        self._drop(ragged, "its lists differ in length")

    def _without_empty_actions(self) -> FetchOptions:
        """A list of keys that are never pressed has no columns to add to the action."""
        options, lists = self._options, self._samples.lists
        empty = {name for name, each in lists.items() if each.lengths == {0}}
        parts = [name for name in options.roles.get("action", ()) if names.match(name, lists) not in empty]
        return replace(options, column=options.roles | {"action": parts}) if parts else options

    def _say_keys(self, has_action: bool) -> None:
        for name, order in self.keys.items():
            note(f"{name!r} becomes multi-hot, in this order: {listing(order, 200)}.")
        if self.keys and not has_action:
            held = [name for name in self.keys if "new" not in name.lower()] or list(self.keys)
            note(f"To make these the action, say --column {shell_word('action=' + ','.join(held))}")

    def layout(self, format: str, cameras: Collection[str], whole_episodes: bool) -> Layout:
        sample = {name: self._sample[name] for name in self._kept} | dict.fromkeys(self.texts, np.zeros(1, np.int64))
        options = self._without_empty_actions()
        layout = choose_layout(
            format, sample, options, alignment="from", whole_episodes=whole_episodes, videos=cameras, use_next=False
        )
        self._say_keys(bool(layout.action))
        return layout

    def dimensions(self, layout: Layout) -> dict[str, list[str]]:
        """The names of the multi-hot columns' components, and of the single numbers that the action joins."""
        parts = layout.roles.get("action", ())
        return {name: [name] for name in parts if len(parts) > 1 and not layout.shapes[name]} | self.keys
