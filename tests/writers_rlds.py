"""RLDS as TensorFlow Datasets writes it. The protocol buffers are spelled out, to share nothing with the reader."""

import json
import struct
import zlib

import google_crc32c
import numpy as np
from episodes import encode

TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def _varint(number):
    number, data = number % 2**64, bytearray()
    while number > 127:
        data.append(number & 127 | 128)
        number >>= 7
    return bytes([*data, number])


def field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def value_list(values):
    """A tf.train.Feature of an array, or of a list of texts or bytes."""
    if not isinstance(values, np.ndarray):
        return field(1, b"".join(field(1, item.encode() if isinstance(item, str) else item) for item in values))
    if values.dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(_varint(int(value)) for value in values.ravel().tolist())))


def example(lists):
    """A value that is bytes is taken as a finished tf.train.Feature."""
    features = {key: values if isinstance(values, bytes) else value_list(values) for key, values in lists.items()}
    return field(1, b"".join(field(1, field(1, key.encode()) + field(2, data)) for key, data in features.items()))


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + masked_crc(struct.pack("<Q", length))


def record(payload):
    return header(len(payload)) + payload + masked_crc(payload)


def tensor(dtype, *shape, encoding="none"):
    return {
        "tensor": {
            "shape": {"dimensions": list(map(str, shape))} if shape else {},
            "dtype": dtype,
            "encoding": encoding,
        }
    }


def image(dtype="uint8", channels=3):
    return {"image": {"shape": {"dimensions": ["-1", "-1", str(channels)]}, "dtype": dtype}}


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": str(length)}}


def encoded(rows, encoding):
    return [zlib.compress(row.tobytes()) if encoding == "zlib" else row.tobytes() for row in rows]


def _nested(leaves):
    groups = {}
    for key, feature in leaves.items():
        first, _, rest = key.partition("/")
        groups.setdefault(first, {})[rest] = feature
    children = {name: group.get("") or _nested(group) for name, group in groups.items()}
    return {
        "featuresDict": {
            "features": {name: sequence(child) if name == "steps" else child for name, child in children.items()}
        }
    }


def _described(key, values):
    if isinstance(values, np.ndarray):
        return tensor(values.dtype.name, *values.shape[key.startswith("steps/") :])
    return {"text": {}} if isinstance(values[0], str) else image()


def save_rlds(folder, splits, features=None, per_shard=2, template=TEMPLATE):
    """`splits` has a list of episodes for each name, and an episode has an array or a list for each key.

    The features are those of the first episode, but for the keys in `features`, where None declares nothing.
    """
    features, stated = features or {}, []
    first = next(iter(splits.values()))[0]
    leaves = {key: _described(key, values) for key, values in first.items() if key not in features} | features
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "features.json").write_text(
        json.dumps(_nested({key: leaf for key, leaf in leaves.items() if leaf}), indent=2)
    )
    for split, episodes in splits.items():
        shards = [episodes[start : start + per_shard] for start in range(0, len(episodes), per_shard)]
        for index, shard in enumerate(shards):
            numbers = {"SHARD_INDEX": f"{index:05}", "SHARD_X_OF_Y": f"{index:05}-of-{len(shards):05}"}
            path = folder / template.format(DATASET="set", SPLIT=split, FILEFORMAT="tfrecord", **numbers)
            path.parent.mkdir(exist_ok=True)
            with open(path, "wb") as file:
                file.writelines(record(example(episode)) for episode in shard)
        stated.append(
            {"name": split, "filepathTemplate": template, "shardLengths": [str(len(shard)) for shard in shards]}
        )
    (folder / "dataset_info.json").write_text(
        json.dumps({"name": "set", "fileFormat": "tfrecord", "splits": stated}, indent=2)
    )
    return folder


def rlds_episode(episode):
    """By the specification: the last row has the last state, and nothing in its action and reward."""
    rows = np.arange(episode.steps + 1)
    return {
        "steps/observation/image": [encode(frame) for frame in episode.frames],
        "steps/observation/state": episode.states,
        "steps/action": np.array([*episode.actions, 0]),
        "steps/reward": np.array([*episode.rewards, 0], np.float32),
        "steps/is_first": rows == 0,
        "steps/is_last": rows == episode.steps,
        "steps/is_terminal": (rows == episode.steps) & episode.terminal,
        "steps/language_instruction": [("stack the cups", "öffne die Tür")[episode.id % 2]] * len(rows),
        "episode_metadata/episode_id": np.array(episode.id // 2, np.int32),
    }


def write_rlds(path, episodes):
    save_rlds(path / "set" / "1.0.0", {"train": [rlds_episode(episode) for episode in episodes]})
    return path
