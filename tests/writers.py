"""The same episodes, written in every format. Each writer returns the path to fetch."""

import json
import struct

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from episodes import encode


def _folder(path):
    path.mkdir(parents=True, exist_ok=True)
    return path


def save_table(path, rows):
    _folder(path.parent)
    pq.write_table(pa.table(rows) if isinstance(rows, dict) else pa.Table.from_pylist(rows), path)
    return path


def step_rows(episodes, alignment="from", frames=True):
    """`from` rows lack the last state, and `into` rows the first."""
    shift = alignment == "into"
    return [
        {
            "episode_id": episode.id,
            "step": step,
            **({"frame": encode(episode.frames[step + shift])} if frames else {}),
            "state": episode.states[step + shift].tolist(),
            "action": episode.actions[step],
            "reward": episode.rewards[step],
            "terminated": bool(episode.flags(True)[step]),
            "truncated": bool(episode.flags(False)[step]),
        }
        for episode in episodes
        for step in range(episode.steps)
    ]


def gamengen_rows(episodes):
    """An `into` table that is known by its columns, and so needs no option."""
    rows = step_rows(episodes, "into")
    return [
        {"step_id" if name == "step" else name: value for name, value in row.items()} | {"health": 9} for row in rows
    ]


def write_gamengen(path, episodes):
    return save_table(path / "steps.parquet", gamengen_rows(episodes))


def write_into_table(path, episodes):
    return save_table(path / "steps.parquet", step_rows(episodes, "into"))


def write_next_table(path, episodes):
    rows = step_rows(episodes)
    following = step_rows(episodes, "into")
    return save_table(
        path / "steps.parquet",
        [
            row | {"next_frame": after["frame"], "next_state": after["state"]}
            for row, after in zip(rows, following, strict=True)
        ],
    )


def write_null_first_table(path, episodes):
    rows = []
    for episode in episodes:
        steps = [row | {"step": row["step"] + 1} for row in step_rows([episode], "into")]
        first = {
            "step": 0,
            "frame": encode(episode.frames[0]),
            "state": [episode.id, 0.0],
            "action": None,
            "reward": None,
        }
        rows += [steps[0] | first | {"terminated": False, "truncated": False}, *steps]
    return save_table(path / "steps.parquet", rows)


def write_episode_table(path, episodes):
    rows = [
        {
            "image_observations": [{"bytes": encode(frame), "path": None} for frame in episode.frames[:-1]],
            "discrete_actions": episode.actions,
            "rewards": [[reward] for reward in episode.rewards],
            "dones": episode.flags(True).tolist(),
        }
        for episode in episodes
    ]
    return save_table(path / "episodes.parquet", rows)


def gym_arrays(episode):
    flags = {"terminations": episode.flags(True), "truncations": episode.flags(False)}
    return {"actions": np.array(episode.actions, np.int64), "rewards": np.array(episode.rewards, np.float64), **flags}


def write_npz(path, episodes, frames=True):
    for episode in episodes:
        pictures = {"image": episode.frames} if frames else {}
        np.savez(_folder(path) / f"episode_{episode.id}.npz", **pictures, state=episode.states, **gym_arrays(episode))
    return path


def write_crafter(path, episodes):
    for episode in episodes:
        np.savez_compressed(
            _folder(path) / f"20240101T{episode.id:06d}-ach1-len{episode.steps}.npz",
            image=episode.frames,
            action=[0, *episode.actions],
            reward=[0, *episode.rewards],
            done=np.arange(episode.steps + 1) == episode.steps,
            discount=[0, *(1.0 - episode.flags(True))],
            ainventory_health=[0] + [9] * episode.steps,
            semantic=np.ones((episode.steps + 1, 64, 64), np.uint8),
        )
    return path


def write_dreamer(path, episodes):
    for episode in episodes:
        rows = np.arange(episode.steps + 1)
        np.savez(
            _folder(path) / f"20240101T{episode.id:06d}-{len(rows)}.npz",
            image=episode.frames,
            action=np.concatenate([np.zeros((1, 8)), np.eye(8)[episode.actions]]).astype(np.float16),
            reward=np.array([0, *episode.rewards], np.float16),
            is_first=rows == 0,
            is_last=rows == episode.steps,
            is_terminal=[False, *episode.flags(True)],
        )
    return path


def flat_arrays(episodes, source="frames"):
    parts = [
        {
            "observations": getattr(episode, source)[:-1],
            "next_observations": getattr(episode, source)[1:],
            **gym_arrays(episode),
        }
        for episode in episodes
    ]
    renamed = {"terminations": "terminals", "truncations": "timeouts"}
    return {renamed.get(name, name): np.concatenate([part[name] for part in parts]) for name in parts[0]}


def save_hdf5(path, arrays):
    with h5py.File(_folder(path.parent) / path.name, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def write_d4rl(path, episodes):
    return save_hdf5(path / "flat.hdf5", flat_arrays(episodes))


def write_robomimic(path, episodes):
    arrays = {}
    for episode in episodes:
        own = {
            "obs/agentview_image": episode.frames[:-1],
            "next_obs/agentview_image": episode.frames[1:],
            "dones": episode.flags(True).astype(int),
        }
        own |= {"actions": episode.actions, "rewards": episode.rewards, "states": episode.states[:-1]}
        arrays |= {f"data/demo_{episode.id}/{name}": array for name, array in own.items()}
    return save_hdf5(path / "demo.hdf5", arrays | {"mask/train": [b"demo_0"]})


def write_ogbench(path, episodes):
    np.savez_compressed(
        _folder(path) / "visual-maze-v0.npz",
        observations=np.concatenate([episode.frames for episode in episodes]),
        actions=np.concatenate([[*episode.actions, 99] for episode in episodes]),
        terminals=np.concatenate([np.arange(episode.steps + 1) == episode.steps for episode in episodes]),
    )
    return path


def spell_bounds(spelling, steps):
    """The arrays that give the bounds of episodes with these numbers of steps."""
    ends = np.cumsum(steps)
    starts = ends - steps
    return {
        "start flags": {"episode_starts": np.isin(range(ends[-1]), starts)},
        "end flags": {"episode_ends": np.isin(range(ends[-1]), ends - 1)},
        "ends": {"episode_ends": ends},
        "ends from zero": {"episode_ends": np.append(0, ends)},
        "lengths": {"episode_lengths": np.array(steps)},
        "lengths and offsets": {"traj_lengths": np.array(steps), "episode_offsets": starts},
        "offsets": {"episode_starts": starts},
        "split points": {"split_points": ends[:-1]},
    }[spelling]


def save_arrays(path, arrays):
    if path.suffix != ".npz":
        return save_hdf5(path, arrays)
    np.savez_compressed(_folder(path.parent) / path.name, **arrays)
    return path


def write_bounded(path, episodes, spelling="ends", file="buffer.npz", last=False):
    """With `last`, each episode has one more observation. End flags come once an episode."""
    arrays = {
        "obs": np.concatenate([episode.frames[: episode.steps + last] for episode in episodes]),
        "actions": np.concatenate([episode.actions for episode in episodes]),
        "rewards": np.concatenate([episode.rewards for episode in episodes]),
        "terminal": np.array([episode.terminal for episode in episodes]),
    }
    return save_arrays(path / file, arrays | spell_bounds(spelling, [episode.steps for episode in episodes]))


def write_imitation(path, episodes):
    arrays = dict(np.load(write_bounded(path, episodes, "split points", last=True)))
    renamed = {"actions": "acts", "rewards": "rews", "split_points": "indices"}
    return save_arrays(path / "buffer.npz", {renamed.get(name, name): array for name, array in arrays.items()})


def write_stable_worldmodel(path, episodes, filler=np.nan):
    rows = np.array([episode.steps + 1 for episode in episodes])
    arrays = {
        "pixels": np.concatenate([episode.frames for episode in episodes]),
        "action": np.concatenate([[*episode.actions, 0] for episode in episodes]),
        "reward": np.concatenate([[filler, *episode.rewards] for episode in episodes]),
        "terminated": np.concatenate([[False, *episode.flags(True)] for episode in episodes]),
        "step_idx": np.concatenate([np.arange(count) for count in rows]),
    }
    return save_hdf5(path / "world.h5", arrays | {"ep_len": rows, "ep_offset": np.cumsum(rows) - rows})


def write_maniskill(path, episodes):
    arrays = {}
    for episode in episodes:
        own = {"obs/sensor_data/base/rgb": episode.frames, "env_states/actors/cube": episode.states}
        arrays |= {f"traj_{episode.id}/{name}": array for name, array in (own | gym_arrays(episode)).items()}
    return save_hdf5(path / "trajectory.h5", arrays)


def write_aloha(path, episodes):
    """With zero-padded JPEG rows."""
    for episode in episodes:
        jpegs = [np.frombuffer(encode(frame, "JPEG", quality=95), np.uint8) for frame in episode.frames[:-1]]
        arrays = {
            "observations/images/top": np.stack([np.pad(jpeg, (0, 2000 - len(jpeg))) for jpeg in jpegs]),
            "observations/qpos": episode.states[:-1],
            "action": episode.actions,
            "compress_len": [list(map(len, jpegs))],
        }
        save_hdf5(path / f"episode_{episode.id}.hdf5", arrays)
    return path


def write_minari(path, episodes, storage="hdf5", jpeg=False):
    """A Dict observation of a picture and a state."""
    data = _folder(path / "data")
    boxes = {"pixels": {"type": "Box", "shape": [16, 32, 3]}, "observation": {"type": "Box", "shape": [2]}}
    spaces = {
        "observation_space": json.dumps({"type": "Dict", "subspaces": boxes}),
        "action_space": '{"type": "Discrete"}',
    }
    (data / "metadata.json").write_text(json.dumps({"data_format": storage, "jpeg_encoding": not jpeg, **spaces}))
    for episode in episodes:
        jpegs = [encode(frame, "JPEG", quality=95) for frame in episode.frames]
        if storage == "hdf5":
            with h5py.File(data / "main_data.hdf5", "a") as file:
                group = file.create_group(f"episode_{episode.id}")
                group.attrs["total_steps"] = episode.steps
                group.update({"observations/observation": episode.states, **gym_arrays(episode)})
                rows = [np.frombuffer(picture, np.uint8) for picture in jpegs]
                if jpeg and len(set(map(len, jpegs))) > 1:
                    group.create_dataset("observations/pixels", (len(rows),), h5py.vlen_dtype(np.uint8))[:] = rows
                else:
                    group["observations/pixels"] = np.stack(rows) if jpeg else episode.frames
            continue
        flat = pa.array(jpegs) if jpeg else pa.FixedSizeListArray.from_arrays(episode.frames.reshape(-1), 16 * 32 * 3)
        observations = pa.StructArray.from_arrays([flat, pa.array(list(episode.states))], list(boxes))
        table = pa.table(
            {
                "observations": observations,
                **{name: np.pad(array, (0, 1)) for name, array in gym_arrays(episode).items()},
            }
        )
        file = _folder(data / str(episode.id)) / f"part-0.{storage}"
        if storage == "parquet":
            pq.write_table(table, file)
        else:
            with pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
    return path


CODECS = {
    "h264": ("libx264", "yuv420p", {"crf": "12", "g": "2", "bf": "0"}),
    "b-frames": ("libx264", "yuv420p", {"crf": "12", "x264-params": "keyint=40:scenecut=0:bframes=3:b-adapt=0"}),
    "open-gop": (
        "libx264",
        "yuv420p",
        {"crf": "12", "x264-params": "keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1"},
    ),
    "full-range": ("libx264", "yuvj444p", {"crf": "12"}),
    "av1": ("libsvtav1", "yuv420p", {"crf": "10", "g": "2", "preset": "12"}),
}


def write_video(path, frames, codec="h264", fps=30):
    name, layout, settings = CODECS[codec]
    with av.open(_folder(path.parent) / path.name, "w") as file:
        stream = file.add_stream(name, fps, options=settings)
        stream.height, stream.width, stream.pix_fmt = 64, 128, layout
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.repeat(4, 0).repeat(4, 1), "rgb24")))
        file.mux(stream.encode())


def tag_as_turned(path, degrees, mirrored=False):
    """Set an MP4's display matrix to a turn to the left and then a mirror. av 15 has no call for it."""
    cos, sin, side = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), -1 if mirrored else 1
    matrix = [round(65536 * value) for value in (side * cos, -sin, 0, side * sin, cos, 0, 0, 0, 16384)]
    data = bytearray(path.read_bytes())
    struct.pack_into(">9i", data, data.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(data)


def write_lerobot(path, episodes, version="v3.0", codec="h264", cameras=("front",), each=4, edit=None):
    """`codec=None` puts images in the tables. Version 3 has `each` episodes a file. `edit` changes their records."""
    joined, keys = version == "v3.0", [f"observation.images.{camera}" for camera in cameras]
    file = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}"
        if joined
        else "chunk-{episode_chunk:03d}/episode_{episode_index:06d}"
    )
    video = f"videos/{{video_key}}/{file}.mp4" if joined else f"videos/{file.replace('/', '/{video_key}/')}.mp4"
    features = {key: {"dtype": "video" if codec else "image"} for key in keys}
    info = {
        "codebase_version": version,
        "fps": 30.0,
        "features": features,
        "data_path": f"data/{file}.parquet",
        "video_path": video,
    }
    (_folder(path / "meta") / "info.json").write_text(json.dumps(info))
    records, each = [], each if joined else 1
    for number, start in enumerate(range(0, len(episodes), each)):
        group, rows = episodes[start : start + each], []
        fields = {"chunk_index": 0, "file_index": number, "episode_chunk": 0, "episode_index": group[0].id}
        for episode in group:
            record = {"episode_index": episode.id, "length": episode.steps}
            for prefix in ["data", *(f"videos/{key}" for key in keys)] if joined else []:
                times = np.array([len(rows), len(rows) + episode.steps], np.float32) / 30
                record |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": number}
                record |= {f"{prefix}/from_timestamp": float(times[0]), f"{prefix}/to_timestamp": float(times[1])}
            records.append(record)
            for row in step_rows([episode]):
                own = {
                    "episode_index": episode.id,
                    "frame_index": row["step"],
                    "observation.state": row["state"],
                    "action": row["action"],
                }
                own |= {"next.reward": row["reward"], "next.done": row["terminated"], "task_index": episode.id % 2}
                rows.append(
                    own | ({} if codec else {key: {"bytes": row["frame"], "path": "frame.png"} for key in keys})
                )
        save_table(path / info["data_path"].format(**fields), rows)
        for key in keys if codec else []:
            write_video(
                path / video.format(video_key=key, **fields),
                [frame for episode in group for frame in episode.frames[:-1]],
                codec,
            )
    records = [edit(record) for record in records] if edit else records
    tasks = [{"task_index": 0, "task": "push"}, {"task_index": 1, "task": "pull"}]
    if joined:
        save_table(path / "meta/episodes/chunk-000/file-000.parquet", records)
        save_table(path / "meta/tasks.parquet", tasks)
    else:
        for name, lines in (("episodes", records), ("tasks", tasks)):
            (path / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
