"""Episodes as folders of numbered pictures."""

import csv
import json

from episodes import encode, frame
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


TUB_PLACES = [(0, 0), (0, 1), (9, 9), (1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (3, 0), (3, 1)]


def write_tub(path):
    """A Donkey Car tub with a deleted record, a second session and a pause."""
    records = [
        {
            "_index": index,
            "_session_id": f"24-01-01_{int(index >= 6)}",
            "_timestamp_ms": 1_700_000_000_000 + 50 * index + 5000 * (index >= 8),
            "cam/image_array": f"{index}_cam_image_array_.jpg",
            "user/angle": index / 16 if index >= 4 else 0,
            "user/mode": "user",
            "user/throttle": 0.5,
        }
        for index in range(len(TUB_PLACES))
    ]
    for record, place in zip(records, TUB_PLACES, strict=True):
        save(path / "tub/images" / record["cam/image_array"], encode(frame(*place), "JPEG"))
    for number, part in enumerate((records[:4], records[4:], [])):
        save(path / f"tub/catalog_{number}.catalog", "".join(json.dumps(record) + "\n" for record in part))
    save(path / "tub/manifest.json", '["cam/image_array"]\n["image_array"]\n{}\n{}\n{"deleted_indexes": [2]}\n')
    return path
