"""Record 5,400 Doom frames of 320x240 as JPEG, a Parquet file an episode. Runs in the peers' environment."""

import io
import random
import sys
from itertools import count, product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import vizdoom
from PIL import Image

FRAMES, LONGEST, HOLD = 5400, 500, 4
BUTTONS = ["MOVE_FORWARD", "ATTACK", "TURN_LEFT", "TURN_RIGHT"]
MOVES = [list(keys) for keys in product((0, 1), repeat=4) if keys[2:] != (1, 1)]


def play(game, episode, most, rng):
    game.new_episode()
    for step in range(most):
        if step % HOLD == 0:
            action = rng.randrange(len(MOVES))
        game.make_action(MOVES[action])
        if (state := game.get_state()) is None:
            return
        Image.fromarray(state.screen_buffer).save(picture := io.BytesIO(), "JPEG", quality=85)
        yield {"episode_id": episode, "step_ids": step, "frames": picture.getvalue(), "actions": action}


def main(out):
    game, rng, left = vizdoom.DoomGame(), random.Random(0), FRAMES
    game.load_config(str(Path(vizdoom.scenarios_path, "deathmatch.cfg")))
    game.set_doom_config_path(str(out.parent / "vizdoom.ini"))
    game.set_available_buttons([getattr(vizdoom.Button, name) for name in BUTTONS])
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_320X240)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_render_hud(True)
    game.set_window_visible(False)
    game.set_seed(0)
    game.init()
    out.mkdir(parents=True)
    for episode in count():
        rows = list(play(game, episode, min(LONGEST, left), rng))
        pq.write_table(pa.Table.from_pylist(rows), out / f"episode_{episode}.parquet")
        if not (left := left - len(rows)):
            return game.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
