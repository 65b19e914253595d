"""Episodes as folders of numbered pictures."""

import csv
import json

from episodes import encode
from writers import save_table, step_rows


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def save_rows(path, rows):
    """A .json file gets a list for each column."""
    if path.suffix == ".parquet":
        save_table(path, rows)
    elif path.suffix == ".jsonl":
        save(path, "".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".json":
        save(path, json.dumps({name: [row[name] for row in rows] for name in rows[0]}))
    else:
        save(path, "")
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


def write_pictures(path, episodes, picture="episode_{e}/{t}.png", table="episode_{e}/steps.csv", cameras=("",)):
    """In the patterns, {e} is the episode, {t} the step and {c} the camera. Only the first camera is upright."""
    tables = {}
    for episode in episodes:
        for step, pixels in enumerate(episode.frames):
            for place, camera in enumerate(cameras):
                name = picture.format(e=episode.id, t=step, c=camera)
                save(path / name, encode(pixels[:, ::-1] if place else pixels))
        if table:
            tables.setdefault(table.format(e=episode.id), []).extend(step_rows([episode], frames=False))
    for name, rows in tables.items():
        save_rows(path / name, rows)
    return path
