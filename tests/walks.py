"""Random walks, whose every value is unique, and a user who knows the truth about them and answers questions."""

import re
import shlex
from dataclasses import dataclass

import numpy as np
from episodes import everything
from typer.testing import CliRunner

from rl_prep import Transitions
from rl_prep.cli.app import app


@dataclass
class Walk:
    """A point that its actions push. There is one state more than actions."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminal: bool

    def __len__(self):
        return len(self.actions)

    def steps(self, alignment="from"):
        """An array for each column. `from` lacks the last state, and `into` the first."""
        ends = np.arange(len(self)) == len(self) - 1
        return {
            "obs": self.states[1:] if alignment == "into" else self.states[:-1],
            "action": self.actions,
            "reward": self.rewards,
            "terminated": ends & self.terminal,
            "truncated": ends & (not self.terminal),
        }


def make_walks(seed=0, lengths=None, smooth=0.0):
    rng, walks = np.random.default_rng(seed), []
    for number, length in enumerate(rng.integers(12, 30, rng.integers(4, 8)) if lengths is None else lengths):
        actions = rng.normal(size=(length, 2))
        for step in range(1, length):
            actions[step] = smooth * actions[step - 1] + np.sqrt(1 - smooth**2) * actions[step]
        moves = 0.1 * actions + 0.01 * rng.normal(size=actions.shape)
        states = 3 * rng.normal(size=2) + np.vstack([[0, 0], moves.cumsum(0)])
        walks.append(Walk(*(own.astype(np.float32) for own in (states, actions, rng.random(length))), number % 3 != 1))
    return walks


def end_to_end(episodes):
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def with_late_resets(walks):
    """As Gymnasium's vector environments give them: the step after an end ignores its action, and resets."""
    ignored = {"action": [[0.5, -0.5]], "reward": [0], "terminated": [False], "truncated": [False]}
    return [
        {
            name: np.concatenate([own, np.asarray(ignored.get(name, walk.states[-1:]), own.dtype)])
            for name, own in walk.steps().items()
        }
        for walk in walks
    ]


def true_transitions(walks, lacks=None, lost=None):
    """`lacks` is the state that was not recorded, and `lost` the (episode, state) whose row is missing."""
    found = []
    for id, walk in enumerate(walks):
        gone = {0 if lacks == "first" else None, lost[1] if lost and lost[0] == id else None}
        for step in range(len(walk)):
            is_last = step == len(walk) - 1
            if gone & {step, step + 1} or (is_last and lacks == "last" and not walk.terminal):
                continue
            following = None if is_last and walk.terminal else walk.states[step + 1].tolist()
            found.append(
                (id, walk.states[step].tolist(), walk.actions[step].tolist(), float(walk.rewards[step]), following)
            )
    return found


def transitions_of(store, obs=None):
    """The next state of a terminal step does not count, since not every source has it."""
    batch = {name: own.tolist() for name, own in everything(store, Transitions(obs=obs)).items()}
    keys = ("episode", "observations", "actions", "rewards", "next_observations", "terminals")
    return [
        (*step, None if terminal else following)
        for *step, following, terminal in zip(*map(batch.get, keys), strict=True)
    ]


def fetch_and_answer(source, store, *flags, alignment="from"):
    """Run the first command that each question offers, but for the true alignment. Gives the questions."""
    command, questions = ["fetch", str(source), "-o", str(store), *flags], []
    while (result := CliRunner().invoke(app, command, catch_exceptions=False)).exit_code:
        questions.append(result.output)
        offered = [shlex.split(line) for line in re.findall(r"(?m)^ +rl-prep (fetch .*)$", result.output)]
        assert offered and len(questions) < 4, "\n".join(questions)
        command = offered[alignment == "into" and "--alignment" in offered[0] and "--alignment" not in command]
    return questions
