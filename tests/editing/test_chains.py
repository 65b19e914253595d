"""Random chains of edits and merges, against slow loops over lists."""

import random
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from episodes import encode, everything, frame, read_off

from rl_prep import Windows, build, edit, fetch, inspect, merge, shard


@dataclass
class Slow:
    """A state is (episode, step, position), or None where it was not recorded. A step is (move, target, reward)."""

    states: list
    steps: list
    terminal: bool

    @property
    def rows(self):
        return [at for at, state in enumerate(self.states) if state]

    def piece(self, start, stop):
        is_end = stop == len(self.rows)
        first, last = self.rows[start] if start else 0, len(self.states) - 1 if is_end else self.rows[stop - 1]
        return Slow(self.states[first : last + 1], self.steps[first:last], self.terminal and is_end)

    def trimmed(self):
        places = [self.states[at][2] for at in self.rows]
        if not (moves := [at for at, (one, other) in enumerate(pairwise(places)) if one != other]):
            return None
        kept = self.piece(moves[0], moves[-1] + 2)
        first, steps = self.rows[moves[0]] if moves[0] else 0, [list(step) for step in kept.steps]
        steps[0][2] += sum(step[2] for step in self.steps[:first])
        steps[-1][2] += sum(step[2] for step in self.steps[first + len(steps) :])
        return Slow(kept.states, steps, self.terminal)

    def slowed(self, ratio):
        first, last = self.rows[0], len(self.states) - 1
        ticks = (first + round(tick * ratio) for tick in range(last + 1))
        kept = sorted({0, last, *(at for at in ticks if at < last)})
        joined = [self.steps[start:stop] for start, stop in pairwise(kept)]
        steps = [(sum(step[0] for step in own), own[-1][1], sum(step[2] for step in own)) for own in joined]
        return Slow([self.states[at] for at in kept], steps, self.terminal)

    def windows(self, side):
        for row, at in enumerate(self.rows):
            step = at - (side == "into")
            is_real = 0 <= step < len(self.steps)
            *action, reward = self.steps[step] if is_real else (0, 0, 0)
            yield list(self.states[at][:2]), self.states[at][2], self.states[at][1], row, action, reward, is_real


def new_store(rng, path, ids):
    lacks, episodes, rows = rng.choice([None, "first", "last"]), [], []
    for id in (next(ids) for _ in range(rng.randint(1, 3))):
        places = np.cumsum([0, *(rng.random() < 0.6 for _ in range(rng.randint(3, 13)))]).tolist()
        states = [(id, step, place) for step, place in enumerate(places)]
        states = [None] * (lacks == "first") + states + [None] * (lacks == "last")
        steps = [(rng.randint(1, 9), rng.randint(1, 9), rng.randint(0, 3)) for _ in states[1:]]
        episodes.append(Slow(states, steps, rng.random() < 0.5))
    if not lacks:
        arrays = (
            {
                "image": np.stack([frame(*state[:2]) for state in own.states]),
                "state": np.float32([state[2:] for state in own.states]),
                "action": np.float32(own.steps)[:, :2],
                "reward": np.float32(own.steps)[:, 2],
                "terminated": own.terminal,
            }
            for own in episodes
        )
        return fetch(arrays, path, fps=36), episodes, 36
    for own in episodes:
        for at, (state, step) in enumerate(zip(filter(None, own.states), own.steps, strict=True)):
            row = {"episode": state[0], "image": encode(frame(*state[:2])), "state": [float(state[2])]}
            row |= {"action": [float(step[0]), float(step[1])], "reward": float(step[2])}
            rows.append(row | {"terminated": own.terminal and at == len(own.steps) - 1})
    pq.write_table(pa.Table.from_pylist(rows), table := path.with_suffix(".parquet"))
    return (
        fetch(table, path, fps=36, alignment="into" if lacks == "first" else "from", set="bounds=marked"),
        episodes,
        36,
    )


def edited(rng, store, episodes, fps, out):
    ids, options = (
        [line["id"] for line in inspect(store, frames=False)["episode_table"]],
        {"rename": {"state": "state"}},
    )
    if rng.random() < 0.5:
        spans = []
        for id, own in zip(ids, episodes, strict=True):
            ends = sorted(rng.sample(range(len(own.rows) + 1), min(rng.choice([2, 3]), len(own.rows) + 1)))
            spans += [(id, start, stop, own.piece(start, stop)) for start, stop in pairwise(ends)]
        *columns, episodes = map(list, zip(*spans, strict=True))
        options["spans"] = dict(zip(("episode", "start", "stop"), columns, strict=True))
    if rng.random() < 0.5 and (moving := [own for own in map(Slow.trimmed, episodes) if own]):
        episodes, options["trim_idle"] = moving, True
    if fps and rng.random() < 0.5:
        ratio = rng.choice([1, 2, 3, 4 / 3])
        episodes, fps = [own.slowed(ratio) for own in episodes], fps / ratio
        options |= {"fps": fps, "delta": [0]}
    return edit(store, out, **options), episodes, fps


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_gives_what_the_loops_give(seed, tmp_path):
    rng, ids, names = random.Random(seed), count(), (tmp_path / f"store-{number}" for number in count())
    store, episodes, fps = edited(rng, *new_store(rng, next(names), ids), next(names))
    for _ in range(3):
        if rng.random() < 0.4:
            other = new_store(rng, next(names), ids)
            other, more, rate = edited(rng, *other, next(names)) if rng.random() < 0.5 else other
            store = merge([store, other], next(names), mix_rates=True)
            episodes, fps = episodes + more, fps if rate == fps else None
        else:
            store, episodes, fps = edited(rng, store, episodes, fps, next(names))
    for side in ("from", "into"):
        recipe = Windows(0, actions=side, obs=["image", "state"], keep=["source_step"])
        if seed % 4:
            batch = everything(store, recipe)
        else:
            batch = everything(shard(build(store, next(names), recipe), next(names), compact=True))
        expected = [window for own in episodes for window in own.windows(side)]
        if "rewards" not in batch:  # as windows do where most of them are in no slot
            assert 2 * sum(window[5] for window in expected) < sum(step[2] for own in episodes for step in own.steps)
            batch["rewards"] = np.array([window[5] for window in expected])
        keys = ("observations", "source_step", "step", "actions", "rewards", "action_valid")
        columns = [batch[key].reshape(len(batch[key]), -1).squeeze(1).tolist() for key in keys]
        found = list(zip(read_off(batch["pixel_values"][:, 0]), *columns, strict=True))
        assert found == expected
    ends = [line["end"] == "terminal" for line in inspect(store, frames=False)["episode_table"]]
    assert ends == [own.terminal for own in episodes]
