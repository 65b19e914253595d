"""The same walks, however they are saved, give their true transitions and ids, at once or after a question."""

import json

import numpy as np
import pytest
from episodes import encode, frame
from hypothesis import given, settings
from hypothesis import strategies as st
from walks import end_to_end, fetch_and_answer, make_walks, transitions_of, true_transitions, with_late_resets
from writers import save_arrays
from writers_pictures import save
from writers_video import save_rows, save_video
from writers_webdataset import save_tar
from writers_zarr import save_zarr

from rl_prep import fetch


def as_rows(arrays):
    return [dict(zip(arrays, row, strict=True)) for row in zip(*(own.tolist() for own in arrays.values()), strict=True)]


def save_npy(path, arrays):
    path.mkdir(parents=True)
    for name, array in arrays.items():
        np.save(path / f"{name}.npy", array)


def save_samples(path, arrays):
    members = [(f"{number:05d}.json", json.dumps(row).encode()) for number, row in enumerate(as_rows(arrays))]
    save_tar(path.with_suffix(".tar"), members)


def save_with_video(path, arrays):
    save_rows(path.with_suffix(".csv"), as_rows(arrays))
    save_video(path.with_suffix(".mp4"), np.stack([frame(0, 0)] * len(arrays["obs"])))


def save_with_pictures(path, arrays):
    save_rows(path / "log.jsonl", as_rows(arrays))
    for number in range(len(arrays["obs"])):
        save(path / f"{number}.png", encode(frame(0, 0)))


WRAPPINGS = {
    "npz": lambda path, arrays: save_arrays(path.with_suffix(".npz"), arrays),
    "hdf5": lambda path, arrays: save_arrays(path.with_suffix(".h5"), arrays),
    "npy": save_npy,
    "parquet": lambda path, arrays: save_rows(path.with_suffix(".parquet"), as_rows(arrays)),
    "csv": lambda path, arrays: save_rows(path.with_suffix(".csv"), as_rows(arrays)),
    "jsonl": lambda path, arrays: save_rows(path.with_suffix(".jsonl"), as_rows(arrays)),
    "tar": save_samples,
    "video": save_with_video,
    "pictures": save_with_pictures,
}
# The columns that tell the episodes apart, from an episode's id and its steps.
BOUNDS = {
    "ids": lambda id, steps: {"episode": np.full_like(steps, id)},
    "steps": lambda id, steps: {"step": steps},
    "ids and steps": lambda id, steps: {"episode": np.full_like(steps, id), "step": steps},
    "flags": lambda id, steps: {},
    "a made-up id": lambda id, steps: {"lap": np.full_like(steps, id)},
    "a made-up flag": lambda id, steps: {"over": steps == steps[-1]},
    "a made-up counter": lambda id, steps: {"age": steps},
}

wrapped = pytest.mark.parametrize("wrapping", WRAPPINGS)
few = settings(max_examples=8)
SEEDS, SMOOTH, ALIGNMENTS = st.integers(0, 9999), st.sampled_from([0, 0.98]), st.sampled_from(["from", "into"])


def columns_of(walks, bounds, alignment):
    episodes = [walk.steps(alignment) | BOUNDS[bounds](id, np.arange(len(walk))) for id, walk in enumerate(walks)]
    if "made-up" in bounds:
        for walk, episode in zip(walks, episodes, strict=True):
            del episode["terminated"], episode["truncated"]
            walk.terminal = False
    return episodes


def read(folder, alignment="from", *flags):
    fetch_and_answer(folder / "source", folder / "store", *flags, alignment=alignment)
    store = json.loads((folder / "store/manifest.json").read_text())["store"]
    return transitions_of(folder / "store", next(own["name"] for own in store["columns"] if "obs" in own["name"]))


def lacks(alignment):
    return "first" if alignment == "into" else "last"


@wrapped
@settings(max_examples=14)
@given(seed=SEEDS, smooth=SMOOTH, alignment=ALIGNMENTS, bounds=st.sampled_from(list(BOUNDS)))
def test_episodes_end_to_end(wrapping, seed, smooth, alignment, bounds, tmp_path_factory):
    folder, walks = tmp_path_factory.mktemp("walks"), make_walks(seed, smooth=smooth)
    WRAPPINGS[wrapping](folder / "source/log", end_to_end(columns_of(walks, bounds, alignment)))
    flags = ["--done", "truncated"] * (bounds == "a made-up flag")
    assert read(folder, alignment, *flags) == true_transitions(walks, lacks(alignment))


@wrapped
@few
@given(seed=SEEDS, smooth=SMOOTH, alignment=ALIGNMENTS)
def test_an_episode_a_file(wrapping, seed, smooth, alignment, tmp_path_factory):
    folder, walks = tmp_path_factory.mktemp("walks"), make_walks(seed, smooth=smooth)
    for id, walk in enumerate(walks):
        WRAPPINGS[wrapping](folder / f"source/run2_episode_{id + 7}_v2", walk.steps(alignment))
    assert read(folder, alignment) == [(id + 7, *rest) for id, *rest in true_transitions(walks, lacks(alignment))]


@wrapped
@few
@given(seed=SEEDS, smooth=SMOOTH)
def test_autoreset_rows(wrapping, seed, smooth, tmp_path_factory):
    folder, walks = tmp_path_factory.mktemp("walks"), make_walks(seed, smooth=smooth)
    WRAPPINGS[wrapping](folder / "source/log", end_to_end(with_late_resets(walks)))
    assert read(folder) == true_transitions(walks)


@wrapped
@few
@given(seed=SEEDS, smooth=SMOOTH, alignment=ALIGNMENTS, bounds=st.sampled_from(list(BOUNDS)[:4]), row=st.integers(2, 9))
def test_a_lost_row(wrapping, seed, smooth, alignment, bounds, row, tmp_path_factory):
    folder, walks = tmp_path_factory.mktemp("walks"), make_walks(seed, smooth=smooth)
    arrays = end_to_end(columns_of(walks, bounds, alignment))
    arrays |= {} if "step" in arrays else {"timestamp": np.arange(len(arrays["obs"])) / 30}
    lost = len(walks[0]) + row
    WRAPPINGS[wrapping](folder / "source/log", {name: np.delete(own, lost, 0) for name, own in arrays.items()})
    expected = true_transitions(walks, lacks(alignment), lost=(1, row + (alignment == "into")))
    assert [step[1:] for step in read(folder, alignment)] == [step[1:] for step in expected]


def with_last_states(walks):
    return [walk.steps() | {"obs": walk.states} for walk in walks]


def save_episode_rows(path, walks):
    rows = [{name: own.tolist() for name, own in episode.items()} for episode in with_last_states(walks)]
    save_rows(path / "episodes.parquet", rows)


def save_groups(path, walks):
    arrays = {f"episode_{id}/{name}": own for id, e in enumerate(with_last_states(walks)) for name, own in e.items()}
    save_arrays(path / "episodes.h5", arrays)


def save_numbered(path, walks):
    arrays = {f"{name}_{id}": own for id, e in enumerate(with_last_states(walks)) for name, own in e.items()}
    save_arrays(path / "episodes.npz", arrays)


def save_offsets(path, walks):
    save_arrays(path / "buffer.npz", end_to_end(with_last_states(walks)) | {"episode_lengths": list(map(len, walks))})


def save_twins(path, walks):
    rows = as_rows(end_to_end([walk.steps() | {"next_obs": walk.states[1:]} for walk in walks]))
    save_rows(path / "steps.jsonl", rows)


def save_episode_axis(path, walks):
    episodes = with_last_states(walks)
    save_arrays(path / "batch.npz", {name: np.stack([own[name] for own in episodes]) for name in episodes[0]})


@pytest.mark.parametrize(
    "write", [save_episode_rows, save_groups, save_numbered, save_offsets, save_twins, save_episode_axis]
)
@few
@given(seed=SEEDS, smooth=SMOOTH)
def test_last_states_need_no_question(write, seed, smooth, tmp_path_factory):
    folder = tmp_path_factory.mktemp("walks")
    walks = make_walks(seed, [9] * 5 if write is save_episode_axis else None, smooth)
    write(folder / "source", walks)
    assert transitions_of(fetch(folder / "source", folder / "store")) == true_transitions(walks)


@few
@given(seed=SEEDS, smooth=SMOOTH)
def test_a_zarr_buffer_and_dicts_from_python(seed, smooth, tmp_path_factory):
    folder, walks = tmp_path_factory.mktemp("walks"), make_walks(seed, smooth=smooth)
    assert transitions_of(fetch(iter(with_last_states(walks)), folder / "own")) == true_transitions(walks)
    arrays = {f"data/{name}": own for name, own in end_to_end([walk.steps() for walk in walks]).items()}
    save_zarr(folder / "source", arrays | {"meta/episode_ends": np.cumsum(list(map(len, walks)))})
    assert read(folder) == true_transitions(walks, "last")


@few
@given(seed=SEEDS, smooth=SMOOTH)
def test_a_vector_environment(seed, smooth, tmp_path_factory):
    lengths = [12, 20, 15, 17, 14, 16, 25, 11, 11]  # each three take 50 rows, with their resets
    folder, walks = tmp_path_factory.mktemp("walks"), make_walks(seed, lengths, smooth)
    streams = [end_to_end(with_late_resets(walks[start : start + 3])) for start in (0, 3, 6)]
    save_arrays(
        folder / "source/rollout.npz", {name: np.stack([own[name] for own in streams], 1) for name in streams[0]}
    )
    found = transitions_of(fetch(folder / "source", folder / "store"))
    assert sorted(step[1:] for step in found) == sorted(step[1:] for step in true_transitions(walks))
