"""Recording, and loading a store that grows, beside Minari and TorchRL. Each side runs in a process of its own."""

import logging
import os
import resource
import shutil
import statistics
import sys
import time
import warnings
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.harness import PEERS_PYTHON, Side, batch_rate, in_turns, rate, remove, serve

STEPS, STATE, ACTION, BATCH = 20, 29, 8, 256
FEW, MANY, REPEATS = 200, 20_000, 5
BETWEEN = 100  # batches between two episodes


def episode(number):
    random = np.random.default_rng(number)
    return {
        "image": random.integers(0, 256, (STEPS + 1, 16, 16, 3), np.uint8),
        "state": random.random((STEPS + 1, STATE), np.float32),
        "action": random.random((STEPS, ACTION), np.float32),
        "reward": random.random(STEPS, np.float32),
    }


def play(env, steps):
    env.reset(seed=0), env.action_space.seed(0)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()


class Ours:
    def __init__(self, work):
        import rl_prep

        logging.disable()
        self.work, self.rl_prep, self.recipe = work, rl_prep, rl_prep.Transitions(obs="state")
        rl_prep.fetch(map(episode, range(MANY)), work / "fetched")
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for name, count in (("few", FEW), ("many", MANY), ("grown", MANY)):
            with rl_prep.Writer(work / name) as writer:
                for number in range(count):
                    writer.add(episode(number))

    def loader(self, folder, recipe=None, **options):
        recipe = getattr(self.rl_prep, recipe)() if recipe else self.recipe
        return self.rl_prep.Loader(
            self.rl_prep.EpisodeDataset(self.work / folder, recipe), BATCH, infinite=True, **options
        )

    def grow(self, folder, what, weighted=False):
        """Calls a second of `add`, of `refresh`, or of that and the next batch."""
        if folder == "few":  # which would else soon be twice as many
            remove(self.work / (folder := "copy"))
            shutil.copytree(self.work / "few", self.work / folder), os.sync()
        loader, times = self.loader(folder, weights="reward" if weighted else None), []
        batches = iter(loader)
        with self.rl_prep.Writer(self.work / folder) as writer:
            for number in range(8):
                arrays, _ = episode(number), list(islice(batches, 5))
                time.sleep(0.02)  # as while a model trains, the threads come to rest
                times.append([time.perf_counter()])
                for call in (lambda arrays=arrays: writer.add(arrays), loader.refresh, lambda: next(batches)):
                    call(), times[-1].append(time.perf_counter())
        first, last = {"add": (0, 1), "refresh": (1, 2), "batch": (1, 3)}[what]
        return 1 / statistics.median(own[last] - own[first] for own in times)

    def open(self, folder):
        return rate(5, lambda: [next(iter(self.loader(folder))) for _ in range(5)])

    def load(self, folder, recipe, count):
        return batch_rate(self.loader(folder, recipe), count, BATCH, lead=200)

    def sample_and_add(self):
        batches, episodes = iter(loader := self.loader("many")), list(map(episode, range(20)))
        with self.rl_prep.Writer(self.work / "many") as writer:

            def rounds():
                for arrays in episodes:
                    writer.add(arrays), loader.refresh(), list(islice(batches, BETWEEN))

            return rate(len(episodes) * BETWEEN * BATCH, rounds)

    def record(self, name, steps, is_recorded=True):
        remove(self.work / "recorded")
        env = gymnasium.make(name)
        env = self.rl_prep.Record(env, self.work / "recorded") if is_recorded else env
        return rate(steps, lambda: (play(env, steps), env.close()))


class Peers:
    def __init__(self, work):
        import torch
        from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

        warnings.simplefilter("ignore")
        os.environ["MINARI_DATASETS_PATH"] = str(work / "minari")
        self.work, self.torch = work, torch
        self.buffers = {
            prefetch: TensorDictReplayBuffer(
                storage=LazyTensorStorage(2 * MANY * STEPS), batch_size=BATCH, prefetch=prefetch or None
            )
            for prefetch in (0, 2)
        }
        everything = torch.cat([self.transitions(number) for number in range(MANY)])
        for buffer in self.buffers.values():
            buffer.extend(everything)

    def transitions(self, number):
        from tensordict import TensorDict

        own, ends = episode(number), np.arange(STEPS) == STEPS - 1
        fields = {"state": own["state"][:-1], "next_state": own["state"][1:], "terminated": ends, "truncated": ends}
        return TensorDict(fields | {name: own[name] for name in ("action", "reward")}, [STEPS])

    def load(self, prefetch):
        return batch_rate(iter(self.buffers[prefetch].sample, None), 3000, BATCH, lead=200)

    def sample_and_add(self, prefetch):
        buffer, episodes = self.buffers[prefetch], list(map(self.transitions, range(20)))

        def rounds():
            for own in episodes:
                buffer.extend(own), list(islice(iter(buffer.sample, None), BETWEEN))

        return rate(len(episodes) * BETWEEN * BATCH, rounds)

    def record(self, name, steps, format):
        import minari

        remove(self.work / "minari")
        env = minari.DataCollector(gymnasium.make(name), data_format=format)
        return rate(steps, lambda: (play(env, steps), env.create_dataset("bench/random-v0"), env.close()))


def recording(work):
    ours, peers = Side(sys.executable, "recording", work), Side(PEERS_PYTHON, "recording", work)
    pairs = {}
    for label, request in {
        "Writer.add": ["add"],
        "refresh": ["refresh"],
        "refresh and the next batch": ["batch"],
        "the same with weights": ["batch", True],
    }.items():
        pairs[f"{label}, a second: at 20,000 episodes, and at 200"] = [
            [(ours, "grow", folder, *request)] for folder in ("many", "few")
        ]
    for label, (method, *request) in {
        "Opening to the first batch, a second": ["open"],
        "Transitions of states, a second": ["load", None, 4000],
        "Windows of small frames, a second": ["load", "Windows", 400],
    }.items():
        pairs[f"{label}: recorded, and fetched"] = [
            [(ours, method, folder, *request)] for folder in ("grown", "fetched")
        ]
    for name in ("CartPole-v1", "Pendulum-v1"):
        recorded = [(ours, "record", name, 10_000)]
        minari = [(peers, "record", name, 10_000, format) for format in ("hdf5", "arrow")]
        pairs[f"Steps of {name} a second: Record, and Minari"] = recorded, minari
        pairs[f"Steps of {name} a second: Record, and not recording"] = (
            recorded,
            [(ours, "record", name, 10_000, False)],
        )
    pairs["Transitions a second: the loader, and TorchRL"] = (
        [(ours, "load", "grown", None, 4000)],
        [(peers, "load", prefetch) for prefetch in (0, 2)],
    )
    pairs[f"The same with an episode added every {BETWEEN} batches"] = (
        [(ours, "sample_and_add")],
        [(peers, "sample_and_add", prefetch) for prefetch in (0, 2)],
    )
    rates = {
        label: in_turns(dict(zip(("first", "second"), sides, strict=True)), REPEATS) for label, sides in pairs.items()
    }
    ours.close(), peers.close()
    print("\n| Work | The first | The second | Ratio |\n|---|--:|--:|--:|")
    for label, own in rates.items():
        print(f"| {label} | {own['first']:,.0f} | {own['second']:,.0f} | {own['first'] / own['second']:.2f} |")


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # TorchRL logs there
        side = (Peers if Path(sys.executable) == PEERS_PYTHON else Ours)(Path(sys.argv[1]))
    serve(side)
