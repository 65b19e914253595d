"""Release 0.2 is the judge of `fetch`: each kind of source must give the same episodes, ids and tensors.

release_2.json was recorded from commit b9c9ed4, by running this file as a script with tests/ and that commit's
package on the path. A new case is recorded in the same way, never from later code.
"""

import hashlib
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import writers
from episodes import EXAMPLES, everything, make_episodes, read_off
from writers import save_arrays, save_table, step_rows
from writers_pictures import save, write_pictures, write_tub
from writers_rlds import write_rlds
from writers_video import rows_of, save_rows, save_video, write_video_documents, write_video_tables
from writers_webdataset import write_webdataset
from writers_zarr import write_zarr

import rl_prep
from rl_prep import Transitions, Windows, fetch

RECORD = Path(__file__).with_name("release_2.json")
EPISODES = make_episodes((6, 2, 3, 4, 11, 5))[1:]


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def table(change, suffix="parquet"):
    return lambda path, episodes: save_rows(path / f"steps.{suffix}", change(step_rows(episodes, frames=False)))


def flat(*dropped, file="flat.npz", **added):
    def write(path, episodes):
        arrays = writers.flat_arrays(episodes, "states")
        arrays |= {name: make(arrays) for name, make in added.items()}
        return save_arrays(path / file, without([arrays], *dropped)[0])

    return write


def table_of_paths(path, episodes):
    rows = step_rows(episodes)
    for number, row in enumerate(rows):
        save(path / f"IMG/{number}.png", row["frame"])
        row["frame"] = f"/home/me/run/IMG/{number}.png"
    return save_rows(path / "log.csv", rows).parent


def one_video(path, episodes):
    save_rows(path / "run.csv", [row for episode in episodes for row in rows_of(episode, "episode_id")])
    return save_video(path / "run.mp4", np.concatenate([episode.frames[:-1] for episode in episodes])).parent


def videos(path, episodes, name="clip_{e}.mp4", cameras=("",), shared=False):
    for episode in episodes:
        for camera in cameras:
            save_video(path / name.format(e=episode.id, c=camera), episode.frames)
    if shared:
        save_table(path / "steps.parquet", step_rows(episodes, frames=False))
    return path


FROM, INTO = {"alignment": "from"}, {"alignment": "into"}
CASES = {
    "table, into": (writers.write_into_table, INTO),
    "table, null first actions": (writers.write_null_first_table, {}),
    "table, next columns": (writers.write_next_table, {}),
    "table, shuffled": (table(lambda rows: rows[1::2] + rows[::2]), FROM),
    "table, only steps": (table(lambda rows: without(rows, "episode_id"), "csv"), FROM),
    "table, only flags": (table(lambda rows: without(rows, "episode_id", "step"), "jsonl"), FROM),
    "table, a lone flag": (table(lambda rows: without(rows, "truncated")), FROM | {"done": "truncated"}),
    "table, named ids": (table(lambda rows: [row | {"episode_id": f"r{row['episode_id']}"} for row in rows]), FROM),
    "table, trimmed": (table(list), FROM | {"trim_end": 1, "episodes": "2-4"}),
    "table of paths": (table_of_paths, FROM),
    "table, an episode a row": (writers.write_episode_table, {}),
    "webdataset": (write_webdataset, INTO),
    "npz": (writers.write_npz, {}),
    "npz, chosen": (writers.write_npz, {"episodes": "3-9", "max_episodes": 2}),
    "crafter": (writers.write_crafter, {}),
    "dreamer": (writers.write_dreamer, {}),
    "dreamer, one-hot": (writers.write_dreamer, {"column": {"action": "action"}}),
    "d4rl": (writers.write_d4rl, {}),
    "d4rl, no timeouts": (flat("timeouts"), {}),
    "d4rl, no next states": (flat("next_observations", file="flat.h5"), {}),
    "antmaze": (flat("next_observations", terminals=lambda own: own["observations"][:, 1] > 1), {}),
    "ogbench": (writers.write_ogbench, {}),
    "arrays with ids": (flat("terminals", "timeouts", episode=lambda own: own["observations"][:, 0]), {}),
    **{
        f"bounds: {spelling}": (partial(writers.write_bounded, spelling=spelling), {})
        for spelling in ("start flags", "end flags", "ends", "lengths", "offsets", "split points")
    },
    "imitation": (writers.write_imitation, {}),
    "stable-worldmodel": (writers.write_stable_worldmodel, {}),
    "robomimic": (writers.write_robomimic, {}),
    "maniskill": (writers.write_maniskill, {}),
    "minari hdf5": (writers.write_minari, {}),
    "minari arrow": (partial(writers.write_minari, storage="arrow"), {}),
    "minari parquet jpeg": (partial(writers.write_minari, storage="parquet", jpeg=True), {}),
    "lerobot 2.0": (partial(writers.write_lerobot, version="v2.0"), {}),
    "lerobot 2.1 images": (partial(writers.write_lerobot, version="v2.1", codec=None), {}),
    "lerobot 3.0": (partial(writers.write_lerobot, cameras=("front", "wrist")), {"episodes": "2,5"}),
    "rlds": (write_rlds, {}),
    "zarr 2": (write_zarr, {}),
    "zarr 3 zip": (partial(write_zarr, version=3, zip=True), {"max_episodes": 3}),
    "videos alone": (videos, {}),
    "videos, two cameras": (partial(videos, name="{c}/{e}.mp4", cameras=("front", "wrist")), {}),
    "videos, one table": (partial(videos, name="videos/episode_{e:03}.mp4", shared=True), {}),
    "videos, a table each": (write_video_tables, {}),
    "videos, in folders": (partial(write_video_tables, table="run {}/steps.csv", video="run {}/screen.mp4"), {}),
    "videos, a document each": (write_video_documents, {}),
    "one video": (one_video, FROM),
    "pictures": (write_pictures, {}),
    "pictures, one table": (partial(write_pictures, picture="frames/{e}_{t}.png", table="steps.jsonl"), {}),
    "pictures, documents": (partial(write_pictures, picture="traj{e}/images0/im_{t}.png", table="traj{e}/a.json"), {}),
    "pictures, two cameras": (partial(write_pictures, picture="{c}/ep{e}/{t}.png", table=None, cameras="ab"), {}),
    "donkey tub": (lambda path, _: write_tub(path), {}),
    "doom": (lambda *_: EXAMPLES / "doom", {}),
    "recorded crafter": (lambda *_: EXAMPLES / "crafter", {"max_episodes": 3}),
}

# The release skipped these flags on an episode's last state, although that is where the source sets them.
FLAGS_ON_LAST_STATES = {
    "ogbench": ["terminals"],
    "stable-worldmodel": ["terminated"],
    "rlds": ["is_last", "is_terminal"],
}


def digest(tensor, exact):
    """Frames that a codec wrote here go by what they show, since its bytes change with its version."""
    is_frames = tensor.ndim >= 4 and tensor.shape[-3] == 3
    values = read_off(tensor) if is_frames and not exact else tensor.numpy().tobytes().hex()
    return hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)} {values}".encode()).hexdigest()[:10]


def observe(case, work, columns=None):
    write, options = CASES[case]
    source = write(work / "source", EPISODES)
    store = fetch(source, work / "store", **options)
    spec = json.loads((store / "manifest.json").read_text())["store"]
    columns = [column["name"] for column in spec["columns"]] if columns is None else columns
    recipes = {"windows": Windows(context=1), **{name: Windows(context=0, obs=name) for name in columns}}
    if "action" in spec["roles"]:
        recipes["transitions"] = Transitions(n_step=2)
    batches = {name: everything(store, recipe) for name, recipe in recipes.items()}
    exact = source.is_relative_to(EXAMPLES)
    return {
        "episodes": " ".join(map(str, np.load(store / "episodes.npy").tolist())),
        "cameras": [camera["name"] for camera in spec["cameras"]],
        "columns": {name: digest(batches.pop(name)["observations"], True) for name in columns},
        **{name: {key: digest(tensor, exact) for key, tensor in batch.items()} for name, batch in batches.items()},
    }


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_source_gives_what_release_2_gave(case, tmp_path):
    expected = json.loads(RECORD.read_text())[case]
    for flag in FLAGS_ON_LAST_STATES.get(case, ()):
        del expected["columns"][flag]
    found = observe(case, tmp_path, list(expected["columns"]))
    found["windows"].pop("action_valid", None)  # a later key
    assert found == expected


if __name__ == "__main__":
    lines = []
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f" {json.dumps(name)}: {json.dumps(observe(name, Path(folder)))}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Recorded from {rl_prep.__file__}", file=sys.stderr)
