"""Episodes as videos with tables beside them."""

import csv
import json

import av
import numpy as np
from writers import save_table, step_rows

COUNT = 60
FIXED = "scenecut=0:b-adapt=0:keyint=15"
KINDS = {
    "plain": ("libx264", {"x264-params": f"{FIXED}:bframes=0"}),
    "b-frames": ("libx264", {"x264-params": FIXED}),
    "open-gop": ("libx264", {"x264-params": f"{FIXED}:open-gop=1"}),
    "intra-refresh": ("libx264", {"x264-params": f"{FIXED}:intra-refresh=1:bframes=0"}),
    "intra-refresh-b": ("libx264", {"x264-params": f"{FIXED}:intra-refresh=1"}),
    "hevc": ("libx265", {"x265-params": f"{FIXED}:open-gop=1:log-level=none"}),
    "mpeg4": ("mpeg4", {"g": "15", "bf": "2"}),
}


def record(path, kind, hidden=0):
    """A pan over coloured squares. Frames before time 0 are hidden by an edit list, as `ffmpeg -ss -c copy` does."""
    scene = np.random.default_rng(0).integers(256, size=(24, 100, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    with av.open(path, "w") as file:
        stream = file.add_stream(KINDS[kind][0], 30, options=KINDS[kind][1])
        stream.codec_context.height, stream.codec_context.width = 96, 160
        for number in range(COUNT + hidden):
            picture = av.VideoFrame.from_ndarray(scene[:, 3 * number :][:, :160].copy(), "rgb24")
            picture.pts = number - hidden
            file.mux(stream.encode(picture))
        file.mux(stream.encode())
    return path


def save_video(path, frames, fps=30):
    """Small and quick to encode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", fps, options={"crf": "5", "preset": "ultrafast", "threads": "1"})
        stream.height, stream.width = frames.shape[1:3]
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    return path


def save_rows(path, rows):
    """In the kind of table that the suffix names. A .json file may also get one document."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        return save_table(path, rows)
    with open(path, "w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in ([rows] if path.suffix == ".json" else rows))
    return path


def rows_of(episode, *without):
    rows = step_rows([episode], frames=False)
    return [{name: value for name, value in row.items() if name not in without} for row in rows]


def document_of(episode):
    rows = rows_of(episode, "episode_id", "step")
    return {name: [row[name] for row in rows] for name in rows[0]} | {"state": episode.states.tolist()}


def write_video_tables(path, episodes, table="run_{}.csv", video="run_{}.mp4"):
    for episode in episodes:
        save_rows(path / table.format(episode.id), rows_of(episode, "episode_id", "step"))
        save_video(path / video.format(episode.id), episode.frames)
    return path


def write_video_documents(path, episodes, split="train"):
    """As IRASim has them."""
    for episode in episodes:
        video = f"videos/{split}/{episode.id}/rgb.mp4"
        about = {
            "task": "robot_trajectory_prediction",
            "texts": [f"do {episode.id % 2}"],
            "episode_id": str(episode.id),
        }
        paths = {"videos": [{"video_path": video}], "latent_videos": [{"latent_video_path": f"{episode.id}.pt"}]}
        save_rows(path / f"annotation/{split}/{episode.id}.json", about | paths | document_of(episode))
        save_video(path / video, episode.frames)
    return path
