"""A folder holds one function's values, whatever was run on it before."""

import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from episodes import ROOT, contents, everything, make_episodes
from writers import write_npz

from rl_prep import RlPrepError, Windows, derive, fetch
from rl_prep.deriving.ingredients import ingredients

LENGTHS = (9, 140, 9, 9)  # a task each, of which the second is far longer than the samples from it
PLACES = [(episode, step) for episode, steps in enumerate(LENGTHS) for step in range(steps + 1)]


@pytest.fixture(scope="module")
def long_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    source = write_npz(folder / "source", make_episodes(LENGTHS))
    return fetch(source, folder / "store")


@pytest.fixture
def values(long_store, tmp_path, monkeypatch):
    """Derives into one folder. With `until`, the function fails at that episode and step, and stays the same."""

    def run(function, until=None, **options):
        monkeypatch.setenv("FAIL_AT", repr(until))

        def fragile(batch):
            if any(repr(place) == os.environ["FAIL_AT"] for place in places(batch)):
                raise MemoryError
            return function(batch)

        call = partial(derive, long_store, tmp_path / "out", name="v", function=fragile, batch_size=2, **options)
        if until:
            with pytest.raises(RlPrepError, match="MemoryError"):
                call()
            return None
        return everything(call(), Windows(context=0, obs="v"))["observations"][:, 0].tolist()

    return run


def places(batch):
    return list(zip(batch["episode"].tolist(), batch["step"].tolist(), strict=True))


def steps_but(place):
    """It differs from the step on one row alone."""
    return lambda batch: batch["step"] + 1000 * torch.tensor([own == place for own in places(batch)])


def expected(place):
    return [step + 1000 * ((episode, step) == place) for episode, step in PLACES]


def from_outside(batch):
    """What it gives changes while its code and all that it refers to stay the same."""
    return steps_but(tuple(map(int, os.environ["ODD_ROW"].split())))(batch)


def test_an_edit_is_noticed_on_whichever_row_it_shows(values):
    values(steps_but(None))
    with pytest.raises(RlPrepError, match=r"episode 1, step 130.*overwrite"):
        values(steps_but((1, 130)))
    assert values(steps_but((1, 130)), overwrite=True) == expected((1, 130))


def test_an_edit_that_changes_no_value_needs_no_overwrite(values, tmp_path, said):
    values(steps_but(None))
    before = contents(tmp_path / "out")
    values(lambda batch: batch["step"])
    assert "Nothing to do" in said() and contents(tmp_path / "out") == before


def test_an_edit_that_shows_only_in_the_padding_is_noticed(values):
    values(lambda batch: batch["step"])
    with pytest.raises(RlPrepError, match="black frame"):
        values(lambda batch: batch["step"] + (batch["pixel_values"] == -1).flatten(1).all(1))


def test_unfinished_work_is_kept_for_the_same_function(values, said):
    values(steps_but(None), until=(3, 4))
    assert values(steps_but(None)) == expected(None) and "keeping 3 finished tasks" in said()


def test_unfinished_work_of_an_edited_function_is_done_again(values):
    values(steps_but(None), until=(3, 4))
    with pytest.raises(RlPrepError, match="unfinished work"):
        values(steps_but((0, 0)))
    assert values(steps_but((1, 130))) == expected((1, 130))


@pytest.mark.parametrize("until", [None, (3, 4)], ids=["finished", "unfinished"])
def test_a_change_outside_the_function_is_noticed_by_samples(values, until, monkeypatch):
    monkeypatch.setenv("ODD_ROW", "9 9")
    values(from_outside, until)
    monkeypatch.setenv("ODD_ROW", "2 5")
    with pytest.raises(RlPrepError, match="episode 2, step 5"):
        values(from_outside)


def test_overwrite_keeps_no_unfinished_work(values, monkeypatch):
    monkeypatch.setenv("ODD_ROW", "9 9")
    values(from_outside, until=(3, 4))
    monkeypatch.setenv("ODD_ROW", "1 130")
    assert values(from_outside, overwrite=True) == expected((1, 130))


def test_an_interrupted_overwrite_goes_on_without_the_option(values, said):
    values(steps_but(None))
    values(steps_but((1, 130)), until=(3, 4), overwrite=True)
    assert values(steps_but((1, 130))) == expected((1, 130)) and "keeping 3 finished tasks" in said()


class Counter:
    """A recurrent function. It counts the rows since the episode changed."""

    def __init__(self):
        self.episode, self.seen = None, 0

    def __call__(self, batch):
        counts = []
        for episode, _ in places(batch):
            self.episode, self.seen = episode, self.seen + 1 if episode == self.episode else 0
            counts.append(self.seen)
        return torch.tensor(counts)


@pytest.mark.parametrize("until", [None, (1, 100), (2, 3)])
def test_a_recurrent_function_gets_each_episode_from_its_start(values, until):
    if until:
        values(Counter(), until)
    assert values(Counter()) == expected(None)


def test_a_finished_folder_of_release_2_stands_for_the_same_values_only(tmp_path, said):
    folders = shutil.copytree(ROOT / "tests/format_v2", tmp_path / "v2")
    before = contents(folders / "scored")
    stored = everything(folders / "scored", Windows(context=0, obs="score"))
    scores = dict(zip(places(stored), stored["observations"][:, 0].tolist(), strict=True))
    again = partial(derive, folders / "latents", folders / "scored", name="score", context=1, role="reward")
    again(function=lambda batch: torch.tensor([scores[place] for place in places(batch)]))
    assert "Nothing to do" in said()
    scores[max(scores)] += 1
    with pytest.raises(RlPrepError, match="they differ at episode"):
        again(function=lambda batch: torch.tensor([scores[place] for place in places(batch)]))
    assert contents(folders / "scored") == before


HELPER = "def scale(values):\n    return values * {factor}\n"
SCRIPT = """
import functools, logging, numpy as np, torch
import helper
from helper import scale

LOG, NAMES, TABLE = logging.getLogger("mine"), {{"a", "b", "c"}}, np.arange({size})

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor({weight}))
        self.register_buffer("shift", torch.tensor({shift}), persistent=False)
        self.activation = torch.nn.{activation}()

    def forward(self, values):
        return self.activation(values * self.weight {sign} self.shift)

@functools.cache
def threshold():
    return {threshold}

net = Net()

@torch.no_grad()
def score(batch, bias={bias}):
    from late import offset
    {comment}
    LOG.debug(NAMES)
    return net(helper.scale(batch["step"])) + TABLE[0] + threshold() + offset + bias
"""
PARTS = {"factor": 2, "size": 3, "weight": 1.0, "shift": 0.0, "activation": "ReLU", "sign": "+", "threshold": 5}
PARTS |= {"bias": 0, "offset": 0, "comment": ""}
HASH = "from rl_prep.deriving import function, ingredients\n"
HASH += "print(ingredients.ingredients(function.load_function('critic.py:score'))[0])"


def test_the_hash_follows_code_and_weights_and_nothing_else(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def hashed(**changes):
        for name, text in {"critic": SCRIPT, "helper": HELPER, "late": "offset = {offset}"}.items():
            (tmp_path / f"{name}.py").write_text(text.format(**PARTS | changes))
        try:
            exec(HASH, {})
        finally:
            sys.modules.pop("helper", None)
        return capsys.readouterr().out

    changes = {"factor": 3, "size": 4, "weight": 1.5, "shift": 1.0, "activation": "Tanh", "sign": "-", "threshold": 6}
    edited = [hashed(**{name: value}) for name, value in (changes | {"bias": 1, "offset": 1}).items()]
    assert len({hashed(), *edited}) == len(PARTS)
    assert (
        hashed(comment="# one\n    # two")
        == hashed()
        == subprocess.check_output([sys.executable, "-c", HASH], text=True)
    )


def test_compiling_again_keeps_the_hash():
    net = torch.nn.Linear(2, 2)
    first, second = ([torch.compile(own, backend="eager") for own in (net, places)] for _ in range(2))
    assert (before := ingredients(first)[0]) == ingredients(second)[0]
    torch.nn.init.ones_(net.bias)
    assert ingredients(first)[0] != before
