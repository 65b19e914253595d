"""Faults that are planted in the episodes of a simulated arm, whose camera shows where it is."""

import shlex

import numpy as np
import pytest
from episodes import run

from rl_prep import fetch, inspect

ROWS = 150


def episode(rng):
    pushes = rng.normal(0, 1, (3, ROWS + 48))
    path = (
        np.stack([np.convolve(np.convolve(own, np.ones(40), "valid"), np.ones(10), "valid") for own in pushes], 1) / 150
    )
    gripper = np.arange(ROWS) // rng.integers(25, 60) % 2
    turn = (np.arange(ROWS) / 20 + rng.uniform(0, 6)) % (2 * np.pi) - np.pi
    action = np.c_[path, gripper, turn]
    state = np.vstack([action[:1], action[:-1]]) + rng.normal(0, 1e-4, action.shape) * [1, 1, 1, 0, 1]
    lines, columns = np.mgrid[-1:1:24j, -1:1:24j]
    blob = np.exp(-6 * ((lines - state[:, 0, None, None]) ** 2 + (columns - state[:, 1, None, None]) ** 2))
    image = 30 + 200 * blob[..., None] + rng.normal(0, 2, (ROWS, 24, 24, 3))
    return {"image": image.astype(np.uint8), "state": state, "action": action}


def idle(before, after):
    def plant(own):
        own |= {name: rows[np.clip(np.arange(-before, ROWS + after), 0, ROWS - 1)] for name, rows in own.items()}

    return plant


def jump(rows):
    def plant(own):
        own["action"][70 : 70 + rows, 1] += 2

    return plant


def stick(dimensions, stop):
    def plant(own):
        own["state"][50:stop, dimensions] = own["state"][50, dimensions]

    return plant


def findings(path, plant=None, planted=(2,), without=()):
    rng = np.random.default_rng(0)
    episodes = [episode(rng) for _ in range(6)]
    for at in planted if plant else ():
        plant(episodes[at])
    episodes = [{name: rows for name, rows in own.items() if name not in without} for own in episodes]
    report = inspect(fetch(episodes, path / "my store", alignment="from"))
    return report["findings"], report["exclude"]


def test_a_gripper_that_switches_and_an_angle_that_wraps_are_sound(tmp_path):
    assert findings(tmp_path) == ([], "")


@pytest.mark.parametrize(
    ("plant", "without", "kind", "flags", "exclude"),
    [
        (idle(20, 0), (), "idle", "--trim-idle", ""),
        (idle(0, 20), (), "idle", "--trim-idle", ""),
        (idle(0, 20), ["state"], "idle", "--cut 2:150:170", ""),
        (jump(1), (), "action_jump", "--cut 2:70:72", "2"),
        (jump(1), ["state"], "action_jump", "--cut 2:70:71", "2"),
        (jump(ROWS), (), "action_jump", "--cut 2:70:71", "2"),
        (stick(2, 80), (), "stuck_sensor", "--cut 2:51:80", "2"),
        (stick(2, ROWS), (), "stuck_sensor", "--cut 2:51:150", "2"),
        (stick(slice(None), 65), (), "stuck_sensor", "--cut 2:51:65", "2"),
    ],
)
def test_a_fault_is_found_and_its_command_mends_it(plant, without, kind, flags, exclude, tmp_path):
    (found,), excluded = findings(tmp_path, plant, without=without)
    assert (found["kind"], found["episodes"], excluded) == (kind, [2], exclude)
    assert found["command"].endswith(flags) and found["command"] in run("inspect", tmp_path / "my store").output
    run(*shlex.split(found["command"])[1:])
    assert inspect(tmp_path / "my store-edited")["findings"] == []


@pytest.mark.parametrize(("steps", "planted"), [(2, range(6)), (-3, range(6)), (5, [2])])
def test_a_camera_that_is_out_of_step(steps, planted, tmp_path):
    def plant(own):
        own["image"] = own["image"][np.clip(np.arange(ROWS) - steps, 0, ROWS - 1)]

    (found,), _ = findings(tmp_path, plant, planted)
    assert (found["kind"], found["lag"], found["episodes"]) == ("camera_lag", steps, list(planted))


def test_a_picture_that_freezes_while_the_arm_moves_is_not_idle(tmp_path):
    def plant(own):
        own["image"][-20:] = own["image"][-20]

    found, excluded = findings(tmp_path, plant)
    assert [own["kind"] for own in found] == ["frozen"] and excluded == "2"
