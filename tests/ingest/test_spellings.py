"""Random episodes, in every spelling of their bounds, files and cells, give the same batches or a refusal."""

import csv
import json
import random

import numpy as np
import oracle
from episodes import everything, make_episodes
from hypothesis import given, settings
from hypothesis import strategies as st
from writers import save_hdf5, save_table

from rl_prep import RlPrepError, Transitions, Windows, fetch

CELLS = {
    "json": json.dumps,
    "numpy": lambda vector: str(np.array(vector)),
    "tuple": lambda vector: str(tuple(vector)),
    "tensor": lambda vector: f"tensor({vector})",
    "spaces": lambda vector: " ".join(map(str, vector)),
    "scalars": lambda vector: str(list(np.float32(vector))),
}
TABLE_BOUNDS = ("ids", "text ids", "steps", "ids and steps", "flags", "starts", "next states", "a file each")
ARRAY_BOUNDS = ("starts", "flags", "ends", "lengths", "lengths and offsets", "split points", "own name")


def rows_of(episode, bounds):
    for step in range(episode.steps):
        row = {"state": episode.states[step].tolist(), "action": episode.actions[step], "reward": episode.rewards[step]}
        yield (
            row
            | {
                "ids": {"episode_id": episode.id},
                "text ids": {
                    "episode_id": f"1.1{'0' * episode.id}" if episode.id < 2 else f"1.{episode.id}0{episode.id}"
                },
                "steps": {"step": step},
                "ids and steps": {"episode_id": episode.id, "step": step},
                "flags": {"truncated": step == episode.steps - 1},
                "starts": {"episode_starts": step == 0},
                "next states": {"next_state": episode.states[step + 1].tolist()},
                "a file each": {},
            }[bounds]
        )


def write_rows(path, rows, cell):
    if path.suffix == ".parquet":
        save_table(path, rows)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            for row in rows:
                writer.writerow({name: CELLS[cell](v) if isinstance(v, list) else v for name, v in row.items()})


def check(source, store, lengths, lacks, **options):
    """Whether the source was read. Where it was, the batches must be the right ones."""
    try:
        fetch(source, store, alignment="from", **options)
    except RlPrepError:
        return False
    episodes = timed_out(lengths)
    windows = everything(store, Windows(context=2, actions="from"))
    expected = oracle.windows(episodes, lacks, 2, actions="from")
    for sample in expected:
        sample["observations"] = np.maximum(sample.pop("pixel_values"), 0)
    oracle.check(windows, expected, without=["episode"])
    try:
        oracle.check(everything(store, Transitions()), oracle.transitions(episodes, lacks))
    except RlPrepError as error:
        rewards = [np.array(episode.rewards) != 0 for episode in episodes]
        assert "rewards would be lost" in str(error)
        assert lacks and 2 * sum(own[-1] for own in rewards) > sum(map(sum, rewards))
    return True


def timed_out(lengths):
    episodes = make_episodes(lengths)
    for episode in episodes:
        episode.terminal = False
    return episodes


LENGTHS = st.lists(st.integers(1, 5), min_size=1, max_size=4).map(lambda lengths: [*lengths, 3])


def test_tables(tmp_path_factory):
    outcomes = []

    @settings(max_examples=80)
    @given(LENGTHS, st.sampled_from(TABLE_BOUNDS), st.sampled_from(list(CELLS)), st.integers(0, 999))
    def one(lengths, bounds, cell, seed):
        folder, rng = tmp_path_factory.mktemp("table"), random.Random(seed)
        files = [list(rows_of(episode, bounds)) for episode in timed_out(lengths)]
        if bounds == "ids and steps":  # then the rows may be in any file, and in any order
            rows = rng.sample([row for file in files for row in file], sum(lengths))
            files = [rows[start::2] for start in range(2)]
        elif bounds != "a file each" and rng.random() < 0.5:
            files = [[row for file in files for row in file]]
        suffix = rng.choice(["parquet", "jsonl", "csv", "tsv"])
        for number, rows in enumerate(files):
            order = rng.sample(list(rows[0]), len(rows[0]))
            write_rows(
                folder / f"run_{5 * number}.{suffix}", [{name: row[name] for name in order} for row in rows], cell
            )
        outcomes.append(check(folder, folder / "store", lengths, None if bounds == "next states" else "last"))

    one()
    assert np.mean(outcomes) > 0.8


def test_flat_arrays(tmp_path_factory):
    outcomes = []

    @settings(max_examples=50)
    @given(LENGTHS, st.sampled_from(ARRAY_BOUNDS), st.booleans(), st.booleans())
    def one(lengths, bounds, last_states, hdf5):
        folder, episodes, ends = tmp_path_factory.mktemp("arrays"), timed_out(lengths), np.cumsum(lengths)
        steps, last_states = np.arange(ends[-1]), last_states and bounds not in ("starts", "flags")
        arrays = {
            "obs": np.concatenate([episode.states[: episode.steps + last_states] for episode in episodes]),
            "actions": np.concatenate([episode.actions for episode in episodes]),
            "rewards": np.concatenate([episode.rewards for episode in episodes]),
        } | {
            "starts": {"episode_starts": np.isin(steps, ends - lengths)},
            "flags": {"timeouts": np.isin(steps, ends - 1)},
            "ends": {"episode_ends": ends},
            "lengths": {"episode_lengths": np.array(lengths)},
            "lengths and offsets": {"ep_len": np.array(lengths), "ep_offset": ends - lengths},
            "split points": {"indices": ends[:-1]},
            "own name": {"cuts": ends},
        }[bounds]
        save_hdf5(folder / "a.h5", arrays) if hdf5 else np.savez(folder / "a.npz", **arrays)
        options = {"column": "episode_ends=cuts"} if bounds == "own name" else {}
        outcomes.append(check(folder, folder / "store", lengths, None if last_states else "last", **options))

    one()
    assert np.mean(outcomes) > 0.8
