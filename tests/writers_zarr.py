"""Replay buffers, written by zarr as Diffusion Policy lays them out."""

import shutil

import numpy as np
import zarr


def buffer_arrays(episodes):
    return {
        "data/img": np.concatenate([episode.frames[:-1] for episode in episodes]),
        "data/state": np.concatenate([episode.states[:-1] for episode in episodes]),
        "data/action": np.concatenate([episode.actions for episode in episodes]),
        "data/reward": np.concatenate([episode.rewards for episode in episodes]),
        "data/terminated": np.concatenate([episode.flags(True) for episode in episodes]),
        "meta/episode_ends": np.cumsum([episode.steps for episode in episodes]),
    }


def save_zarr(path, arrays, version=2, every=True, **settings):
    """A setting that is named like an array's last part is for that array alone."""
    group = zarr.open_group(path, mode="w", zarr_format=version)
    for name, values in arrays.items():
        own = {"chunks": (5 if values.ndim > 2 else 16, *values.shape[1:])} | settings.get(name.split("/")[-1], {})
        array = group.create_array(
            name, shape=values.shape, dtype=values.dtype, config={"write_empty_chunks": every}, **own
        )
        array[:] = values
    return path


def zipped(folder, top=False):
    archive = shutil.make_archive(folder, "zip", *((folder.parent, folder.name) if top else (folder,)))
    shutil.rmtree(folder)
    return folder.with_name(archive.rpartition("/")[2])


def write_zarr(path, episodes, version=2, zip=False):
    """Version 2 has frames in Blosc, and version 3 has them in shards."""
    frames = {"compressors": {"id": "blosc", "cname": "zstd"}} if version == 2 else {"shards": (10, 16, 32, 3)}
    folder = save_zarr(path / "buffer.zarr", buffer_arrays(episodes), version, img=frames)
    return zipped(folder) if zip else folder
