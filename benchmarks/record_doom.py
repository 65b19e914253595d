"""Record Doom under a random policy. As a program: 5,400 frames of 320x240 as JPEG, a Parquet file an episode."""

import io
import random
import sys
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import vizdoom
from PIL import Image

FRAMES, LONGEST, HOLD = 5400, 500, 4
BUTTONS = ["MOVE_FORWARD", "ATTACK", "TURN_LEFT", "TURN_RIGHT"]
MOVES = [list(keys) for keys in product((0, 1), repeat=4) if keys[2:] != (1, 1)]


def play(game, most, rng):
    game.new_episode()
    for step in range(most):
        if step % HOLD == 0:
            action = rng.randrange(len(MOVES))
        game.make_action(MOVES[action])
        if (state := game.get_state()) is None:
            return
        yield state.screen_buffer, action


def episodes(work, frames, resolution):
    """Each is a list of (frame, the action that led to it)."""
    game, rng = vizdoom.DoomGame(), random.Random(0)
    game.load_config(str(Path(vizdoom.scenarios_path, "deathmatch.cfg")))
    game.set_doom_config_path(str(work / "vizdoom.ini"))
    game.set_available_buttons([getattr(vizdoom.Button, name) for name in BUTTONS])
    game.set_screen_resolution(getattr(vizdoom.ScreenResolution, f"RES_{resolution}"))
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_render_hud(True)
    game.set_window_visible(False)
    game.set_seed(0)
    game.init()
    while frames:
        yield (steps := list(play(game, min(LONGEST, frames), rng)))
        frames -= len(steps)
    game.close()


def as_jpeg(frame):
    Image.fromarray(frame).save(picture := io.BytesIO(), "JPEG", quality=85)
    return picture.getvalue()


def main(out):
    out.mkdir(parents=True)
    for episode, steps in enumerate(episodes(out.parent, FRAMES, "320X240")):
        rows = [
            {"episode_id": episode, "step_ids": step, "frames": as_jpeg(frame), "actions": action}
            for step, (frame, action) in enumerate(steps)
        ]
        pq.write_table(pa.Table.from_pylist(rows), out / f"episode_{episode}.parquet")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
