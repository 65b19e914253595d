"""RLDS, as TensorFlow Datasets saves it: an episode a record, with its steps as lists."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import BinaryIO

from rl_prep.core import names
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import note, warn
from rl_prep.disk.images import is_image
from rl_prep.sources.account import leave_out
from rl_prep.sources.episodes import TASK, Part, Reader, Source, Steps
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tfds.example import parse_entry, parse_example
from rl_prep.sources.files.tfds.features import Feature, features_of
from rl_prep.sources.files.tfds.one_list import read_entry
from rl_prep.sources.files.tfds.records import Record, spelled_texts
from rl_prep.sources.files.tfds.tfrecord import read_record, seek_payload
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.formats.groups import WHOLE_EPISODES
from rl_prep.sources.formats.rlds_shards import (
    FEATURES,
    choose_folder,
    choose_split,
    list_records,
    offsets_of,
    set_folders,
)
from rl_prep.sources.mapping import Entries, Mapping, roles_as_entries
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.root import Root
from rl_prep.sources.questions import Answer, Question
from rl_prep.sources.roles import usual_roles

_METADATA = "episode_metadata."
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction", "task_description", "task")
_UNIT_BYTES = 64 << 20  # a larger shard is shared among tasks

# Real sets break the flags, so only the record says where an episode starts and ends.
_STATED = (
    WHOLE_EPISODES | {"alignment": "from"} | roles_as_entries(dict.fromkeys(("first", "episode_starts", "next"), ()))
)
# The parts of a dict that policies are usually trained on: translation, rotation and gripper.
_USUAL_ACTIONS = (
    ("rel_actions_world",),
    ("world_vector", "rotation_delta", "gripper_closedness_action"),
    ("world_vector", "rotation_delta", "open_gripper"),
    ("world_vector", "gripper_closedness_action"),
    ("future.xyz_residual[0:3]", "future.axis_angle_residual[0:3]", "future.target_close[0:1]"),
)

Features = dict[str, Feature]


def _record(file: BinaryIO, offset: int, where: str, only: str | None) -> Record:
    if only:
        length = seek_payload(file, offset, where)
        if (entry := read_entry(file, length, only)) and (lists := parse_entry(entry)):
            return Record(lists, length, where)
    payload = read_record(file, offset, where)
    return Record(parse_example(payload), len(payload), where)


def _records(root: Root, parts: Sequence[Part], only: str | None = None) -> Iterator[tuple[Part, Record]]:
    """A record is emptied when the next is asked for, so that only one is held.

    With `only`, the other lists may be skipped, and so may the CRC. That is for records that were read whole before.
    """
    with reading(parts[0].file), open(path := root.path(parts[0].file), "rb") as file:
        for part, offset in zip(parts, offsets_of(path, parts), strict=True):
            where = f"{part.file}, record {part.place[0] + 1} (episode {part.id})"
            with reading(where):
                record = _record(file, offset, where, only)
            yield part, record
            record.lists.clear()


@dataclass(frozen=True)
class Records(Reader):
    features: Features  # by the name of the column or camera

    def _steps(self, part: Part, record: Record, wanted: Features) -> Steps:
        own = [each for each in wanted.values() if each.stepwise and each.entries and each.list_key in record.lists]
        if not (rows := record.steps(own if len(wanted) == 1 and own else self.features.values())):
            return Steps(part, {}, rows=0)
        for feature in self.features.values() if len(wanted) > 1 else ():
            if feature.kind == "image" and feature.list_key in record.lists:
                record.check_length(feature, rows)
        found = {name: record.array(feature, rows) for name, feature in wanted.items()}
        arrays = {name: array for name, array in found.items() if array is not None and wanted[name].stepwise}
        values = {name: array[:] for name, array in found.items() if array is not None and name not in arrays}
        unread = dict.fromkeys(found.keys() - arrays.keys() - values.keys(), "it is absent, or not of one shape")
        return Steps(part, arrays, values, unread, rows)

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        features = {name: each for name, each in self.features.items() if wanted is None or name in wanted}
        # A lone camera whose own list tells the number of steps is read without the rest of the record.
        lone = [each.list_key for each in features.values() if each.kind == "image" and len(each.sequences) == 1]
        for part, record in _records(self.root, parts, lone[0] if lone and len(features) == 1 else None):
            with reading(record.where):
                steps = self._steps(part, record, features)
                if not steps.rows and not lone:
                    warn(f"{record.where} has no steps, and is left out.")
                yield steps


def _column_name(feature: Feature) -> str:
    """steps/observation/state is observation.state, and all that is outside the steps is episode_metadata.NAME."""
    name = feature.key.replace("/", ".")
    return name.removeprefix("steps.") if feature.stepwise else _METADATA + name.removeprefix(_METADATA)


def _declared(files: Files, name: str) -> list[Feature]:
    document = files.json(name)
    with reading(name):
        declared = list(features_of(document))
    if not any(feature.stepwise for feature in declared):
        raise DataError(
            f"{name} has no sequence named steps, so this is a TFDS data set but not RLDS. Save its episodes as tables."
        )
    return declared


def _readable(declared: list[Feature]) -> Features:
    for problem in dict.fromkeys(filter(None, (feature.problem for feature in declared))):
        left = (_column_name(feature) for feature in declared if feature.problem == problem)
        leave_out("array", left, problem, warning=True)
    return {_column_name(feature): feature for feature in declared if not feature.problem}


def _with_pictures(features: Features, record: Record) -> Features:
    """A tensor of strings may hold image files."""

    def holds_pictures(feature: Feature) -> bool:
        return (
            feature.kind == "text" and record.has_first(feature) and is_image(record.lists[feature.list_key].strings[0])
        )

    return {name: replace(each, kind="image") if holds_pictures(each) else each for name, each in features.items()}


def _instruction(features: Features, record: Record) -> Feature | None:
    """Text goes before integers that spell one."""

    def spells_text(name: str) -> bool:
        codes = record.array(features[name], record.steps(features.values())) if "instruction" in name else None
        return codes is not None and spelled_texts(codes[:1]) is not None

    ordered = sorted(features, key=lambda name: not features[name].stepwise)
    kinds = [name for name in ordered if features[name].kind == "text"], list(filter(spells_text, ordered))
    found = (name for kind in kinds for usual in _INSTRUCTIONS for name in kind if names.match(usual, [name]))
    if TASK in features or not (name := next(found, None)):
        return None
    note(f"The task ({TASK}) is the text of {name}.")
    return replace(features[name], spells_text=features[name].kind == "numbers")


def _present(files: Files, parts: Sequence[Part], declared: list[Feature]) -> tuple[Features, dict[str, Part]]:
    """The features to read, and the first episode in which each camera shows a picture.

    Later episodes are read only while a camera has shown none.
    """
    features, shown, known = _readable(declared), dict[str, Part](), tuple(f"{feature.key}/" for feature in declared)
    unseen: list[str] | None = None
    for part, record in (found for own in parts if files.path(own.file) for found in _records(files.root, [own])):
        with reading(record.where):
            if unseen is None and record.steps(features.values()):
                leave_out(
                    "array", (key for key in record.lists if not f"{key}/".startswith(known)), f"not in {FEATURES}"
                )
                features = _with_pictures(features, record)
                features |= {TASK: task} if (task := _instruction(features, record)) else {}
                unseen = [name for name, feature in features.items() if feature.kind == "image"]
            shown |= {name: part for name in unseen or () if name not in shown and record.has_first(features[name])}
        if unseen is not None and len(shown) == len(unseen):
            break
    if unseen is None:
        raise DataError("None of the chosen episodes has any steps. Check that this is the right source and split.")
    leave_out(
        "array", empty := [name for name in unseen if name not in shown], "empty at the start of every episode", True
    )
    return {name: feature for name, feature in features.items() if name not in empty}, shown


def _action(features: Features) -> tuple[str, ...] | Question:
    """For an action that is a dict. Its parts may be alternatives, or hold later steps too."""
    parts = [
        name for name, each in features.items() if name.startswith(("action.", "actions.")) and each.kind == "numbers"
    ]
    for usual in _USUAL_ACTIONS if parts else ():
        chosen = tuple(f"{parts[0].partition('.')[0]}.{name}" for name in usual)
        has_rotation = any("rotation_delta" in name for name in parts) == ("rotation_delta" in usual)
        if all(name.partition("[")[0] in parts for name in chosen) and (has_rotation or "world_vector" not in usual):
            return chosen
    if len(parts) < 2:
        return tuple(parts)
    return Question(
        "The action is a dict whose parts may be alternatives. Which of them, in which order, is the action? "
        "NAME[0:3] takes some of a part's values.",
        [Answer("All, joined", {"columns.action": tuple(parts)}), Answer("One alone", {"columns.action": (parts[0],)})],
        [f"{name}: {count(prod(features[name].row_shape), 'value')}" for name in parts],
    )


def _components(name: str, size: int) -> list[str]:
    name = name.removeprefix("action.")
    return [name] if size == 1 else [f"{name}[{place}]" for place in range(size)]


def _conventions(features: Features) -> Entries:
    """By the specification, the row with `is_last` holds only the last state. Many sets put a real step there."""
    is_droid = "observation.exterior_image_1_left" in features or "action_dict.cartesian_position" in features
    stated: Entries = {"last_row": "step" if is_droid else "by-reward"} if "is_last" in features else {}
    return stated | {"columns.invalid": (_METADATA + "invalid",)}


def open_source(contents: Contents) -> Source | None:
    files, options = contents.files, contents.options
    if not set_folders(files.sizes):
        return None
    folder = choose_folder(files, options)
    parts = list_records(files, choose_split(files, folder, options), options)
    chosen = [parts[at] for at in options.choose([part.id or 0 for part in parts])]
    features, shown = _present(files, chosen, _declared(files, folder + FEATURES))
    mapping = Mapping().offer(_STATED | _conventions(features), "format", "RLDS")
    action = () if "action" in options.roles or "action" in usual_roles(features) else _action(features)
    if action and not isinstance(action, Question):
        mapping.offer({"columns.action": action}, "format", "the usual action of this set")
    cameras = {f"has_{name.rpartition('.')[2]}" for name in shown}
    if flags := [flag for name in features if (flag := name.removeprefix(_METADATA)) in cameras]:
        note(
            f"The flags {listing(flags)} are kept as columns, and leave no camera out. Where one is false, the "
            "pictures may be blank, which `rl-prep inspect` shows. --camera chooses the cameras."
        )
    record_bytes = files.sizes[chosen[0].file] // chosen[0].place[1]
    return Source(
        title="RLDS",
        files=files,
        reader=Records(files.root, features),
        parts=parts,
        mapping=mapping,
        questions=[action] if isinstance(action, Question) else [],
        listed=True,
        per_unit=max(_UNIT_BYTES // max(record_bytes, 1), 1),
        listing=lambda part: [name for name in shown if shown[name] is part],
        dimensions={
            name: _components(name, prod(each.row_shape))
            for name, each in features.items()
            if name.startswith("action.")
        },
        extras="",
    )
