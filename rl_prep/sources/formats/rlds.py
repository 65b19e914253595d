"""RLDS, as TensorFlow Datasets saves it: an episode a record, with its steps as lists."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.core.progress import note
from rl_prep.disk.images import is_image
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.files.tfds.features import Feature, features_of
from rl_prep.sources.files.tfds.records import Record, spelled_texts
from rl_prep.sources.formats.rlds_shards import FEATURES, choose_folder, choose_split, choose_units, set_folders
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.choose_layout import choose_layout
from rl_prep.sources.readers.layout import Layout
from rl_prep.sources.readers.record_episodes import RecordEpisodes, records
from rl_prep.sources.readers.source import Source, Unit
from rl_prep.sources.readers.survey import Survey
from rl_prep.sources.roles import KEYS, usual_roles

_METADATA, _TASK = "episode_metadata.", "task_index"
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction", "task_description", "task")

Features = dict[str, Feature]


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


def _with_steps(files: Files, units: list[Unit], features: Features) -> Iterator[Record]:
    return (record for unit in units for _, record in records(files.root, unit) if record.steps(features.values()))


def _with_pictures(features: Features, record: Record) -> Features:
    """A tensor of strings may hold image files."""

    def holds_pictures(feature: Feature) -> bool:
        return (
            feature.kind == "text" and record.has_first(feature) and is_image(record.lists[feature.list_key].strings[0])
        )

    return {name: replace(each, kind="image") if holds_pictures(each) else each for name, each in features.items()}


def _first_row(feature: Feature, record: Record, steps: int) -> Array:
    """Text is shown as empty, because a path in it would be taken for a frame."""
    if feature.kind == "text":
        return np.array([""], object)
    if (array := record.array(feature, steps)) is None:
        is_ragged = feature.list_key in record.lists and not feature.entries
        return np.zeros((1, 1), object) if is_ragged else np.zeros(1)  # refused later, or left out, with that reason
    return array[:1].copy()


def _sample(
    features: Features, episodes: Iterator[Record], declared: list[Feature]
) -> tuple[Features, dict[str, Array]]:
    """The features to read, and a row of each. Later episodes are read only while a camera has shown no picture."""
    if (record := next(episodes, None)) is None:
        raise DataError("None of the chosen episodes has any steps. Check that this is the right source and split.")
    known = tuple(f"{feature.key}/" for feature in declared)
    leave_out("array", (key for key in record.lists if not f"{key}/".startswith(known)), f"not in {FEATURES}")
    with reading(record.where):
        features, steps = _with_pictures(features, record), record.steps(features.values())
        sample = {name: _first_row(each, record, steps) for name, each in features.items() if each.kind != "image"}
    unseen = {name: feature for name, feature in features.items() if feature.kind == "image"}
    while record is not None:
        for name in [name for name in unseen if record.has_first(unseen[name])]:
            sample[name] = np.array(record.lists[unseen.pop(name).list_key].strings[:1], object)
        record = next(episodes, None) if unseen else None
    leave_out("array", unseen, "empty at the start of every episode", warning=True)
    single = [name for name, row in sample.items() if not features[name].stepwise and is_camera(name, row)]
    leave_out("array", single, "not one picture for each step", warning=True)
    kept = {name: feature for name, feature in features.items() if name in sample and name not in single}
    return kept, {name: sample[name] for name in kept}


def _instruction(features: Features, sample: Mapping[str, Array]) -> str | None:
    """Text goes before integers that spell one."""
    ordered = sorted(features, key=lambda name: not features[name].stepwise)
    texts = [name for name in ordered if features[name].kind == "text"]
    spelled = [name for name in ordered if "instruction" in name and spelled_texts(sample[name]) is not None]
    found = (
        name for kind in (texts, spelled) for usual in _INSTRUCTIONS for name in kind if names.match(usual, [name])
    )
    return None if _TASK in features else next(found, None)


def _action_parts(features: Features, options: FetchOptions) -> list[str]:
    if "action" in options.roles or "action" in usual_roles(features):
        return []
    return [
        name for name, each in features.items() if name.startswith(("action.", "actions.")) and each.kind == "numbers"
    ]


def _components(name: str, shape: tuple[int, ...]) -> list[str]:
    name = name.removeprefix("action.")
    return [name] if prod(shape) == 1 else [f"{name}[{place}]" for place in range(prod(shape))]


def _explain(layout: Layout, parts: list[str], instruction: str | None) -> None:
    if len(parts) > 1:
        order = listing((f"{name} ({prod(layout.shapes[name])})" for name in parts), 40)
        note(f"The action joins its parts in the order of their names: {order}. --column action=A,B says otherwise.")
    if instruction:
        note(f"The task ({_TASK}) is the text of {instruction}.")
    if "is_last" in layout.shapes and layout.role("done") and layout.alignment == "from":
        note("An episode's last row is only its last state where it has is_last and no reward.")
    cameras = {f"has_{name.rpartition('.')[2]}" for name in layout.cameras}
    if flags := [flag for name in layout.shapes if (flag := name.removeprefix(_METADATA)) in cameras]:
        note(
            f"The flags {listing(flags)} are kept as columns, and leave no camera out. Where one is false, the "
            "pictures may be blank, which `rl-prep inspect` shows. --camera chooses the cameras."
        )


def _channels(layout: Layout, features: Mapping[str, Feature]) -> dict[str, int]:
    return {name: 4 for name in layout.cameras if features[name].kind == "image" and features[name].shape[-1:] == (4,)}


def recognises(survey: Survey) -> bool:
    return bool(set_folders(survey.files.sizes))


def open_source(survey: Survey) -> Source:
    files, options = survey.files, survey.options
    folder = choose_folder(files, options)
    shards = choose_split(files, folder, options)
    declared = _declared(files, folder + FEATURES)
    features, units = _readable(declared), choose_units(files, shards, options)
    features, sample = _sample(features, _with_steps(files, units, features), declared)
    if instruction := _instruction(features, sample):
        features[_TASK] = replace(features[instruction], spells_text=features[instruction].kind == "numbers")
        sample[_TASK] = np.array([""], object)
    if parts := _action_parts(features, options):
        options = replace(options, column=options.roles | {"action": parts})
    # Real sets break the flags, so only the record says where an episode starts and ends.
    ignored = (*KEYS, "first", "episode_starts")
    layout = choose_layout(
        "RLDS", sample, options, alignment="from", whole_episodes=True, ignored_roles=ignored, use_next=False
    )
    _explain(layout, parts, instruction)
    reader = RecordEpisodes(files.root, replace(layout, channels=_channels(layout, features)), features)
    joined = layout.roles.get("action", ())
    dimensions = {name: _components(name, layout.shapes[name]) for name in joined if len(joined) > 1}
    return Source(files, reader, units, dimensions=dimensions, selected=True)
