"""zarr replay buffers as their writers leave them, and as they get damaged."""

import json
import pickle
import shutil
import struct
import sys
import tracemalloc
from zipfile import ZipFile

import imagecodecs
import numcodecs
import numpy as np
import pytest
import writers
import zarr
from episodes import everything, make_episodes, refused
from writers_zarr import buffer_arrays, save_zarr, write_zarr, zipped

from rl_prep import EpisodeDataset, RlPrepError, Windows, fetch

EPISODES = make_episodes((4, 1, 7))
ARRAYS = buffer_arrays(EPISODES)
FRAMES, ENDS = ARRAYS["data/img"], ARRAYS["meta/episode_ends"]
FEW = {name: ARRAYS[name] for name in ("data/img", "data/action", "meta/episode_ends")}


def frames_of(source, tmp_path, **options):
    batch = everything(fetch(source, tmp_path / "store", overwrite=True, **options), Windows(context=0))
    return batch["pixel_values"][:, 0].permute(0, 2, 3, 1).numpy()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_refused(source, tmp_path, message, **options):
    with refused(RlPrepError, match=message):
        fetch(source, tmp_path / "refused", overwrite=True, **options)


SHARDS = {"chunks": (2, 8, 32, 3), "shards": {"shape": (6, 16, 32, 3), "index_location": "start"}}
LAYOUTS = {
    "nested keys": (2, {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "compressors": numcodecs.Zlib()}),
    "tiles": (2, {"chunks": (7, 6, 20, 2), "order": "F", "filters": [numcodecs.Delta("u1")]}),
    "dotted keys": (3, {"chunk_key_encoding": {"name": "default", "separator": "."}}),
    "shards": (3, SHARDS | {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]}),
}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunks_in_any_layout_give_the_same_frames(layout, tmp_path, said):
    version, settings = LAYOUTS[layout]
    folder = save_zarr(tmp_path / "set/b.zarr", FEW, version, img=settings)
    zarr.open_group(folder).attrs["fps"] = 10
    zarr.consolidate_metadata(folder)
    assert np.array_equal(frames_of(folder, tmp_path), FRAMES)
    assert np.array_equal(frames_of(zipped(folder, top=True).parent, tmp_path), FRAMES)
    assert EpisodeDataset(tmp_path / "store").fps == 10 and "Leaving out" not in said()


@pytest.mark.parametrize("codec", ["jpeg2k", "jpegxl"])
def test_image_codecs_with_the_settings_of_umi_and_no_action(codec, tmp_path):
    arrays = {"data/camera0_rgb": FRAMES, "meta/episode_ends": ENDS}
    folder = save_zarr(tmp_path / "b.zarr", arrays, camera0_rgb={"chunks": (1, 16, 32, 3)}) / "data/camera0_rgb"
    edit(folder / ".zarray", compressor={"id": f"imagecodecs_{codec}", "level": 99, "numthreads": 1, "index": None})
    encode = getattr(imagecodecs, f"{codec}_encode")
    for row, frame in enumerate(FRAMES):
        (folder / f"{row}.0.0.0").write_bytes(encode(frame))
    assert np.array_equal(frames_of(tmp_path / "b.zarr", tmp_path), FRAMES)
    for wrong in (np.zeros((64, 64, 3), np.uint8), np.zeros((8, 8, 3), np.uint8)):
        (folder / "3.0.0.0").write_bytes(encode(wrong))
        assert_refused(tmp_path / "b.zarr", tmp_path, r"chunk data/camera0_rgb/3\.0\.0\.0")


@pytest.mark.parametrize("frames", [FRAMES.astype(">f4"), (FRAMES / np.float32(255)).transpose(0, 3, 1, 2)])
def test_float_frames_are_a_camera_and_other_floats_are_not(frames, tmp_path):
    points = np.random.default_rng(0).random((12, 16, 16, 3), np.float32)
    source = save_zarr(tmp_path / "b.zarr", FEW | {"data/img": frames, "data/camera_points": points})
    assert np.array_equal(frames_of(source, tmp_path), FRAMES)
    batch = everything(tmp_path / "store", Windows(context=0, obs="camera_points"))
    assert any(np.array_equal(values[:, 0], points) for values in batch.values() if values.ndim == 5)


def test_padding_is_left_out_but_ends_that_are_one_short_are_refused(tmp_path, said):
    padded = {name: np.concatenate([FEW[name], FEW[name][:3]]) for name in ("data/img", "data/action")}
    source = save_zarr(tmp_path / "b.zarr", FEW | padded | {"meta/score": np.arange(3), "meta/limits": np.ones(2)})
    assert np.array_equal(frames_of(source, tmp_path, episodes="1-2"), FRAMES[4:])
    assert "3 rows after its last episode" in said() and "Leaving out meta/limits" in said()
    assert_refused(
        save_zarr(source, FEW | {"meta/episode_ends": np.array([3, 5, 11])}), tmp_path, "accounts for 11 rows"
    )


def test_a_missing_chunk_is_named_and_only_matters_where_it_is_needed(tmp_path, said):
    source = write_zarr(tmp_path, EPISODES)
    (source / "data/img/1.0.0.0").unlink()
    assert_refused(source, tmp_path, r"chunk data/img/1\.0\.0\.0 is missing(?!.*fill-missing)")
    assert np.array_equal(frames_of(source, tmp_path, max_episodes=2), FRAMES[:5])
    (source / "data/img/0.0.0.0").unlink()
    assert EpisodeDataset(fetch(source, tmp_path / "a", column={"frames": "none"}))[11]["step"] == 6
    assert EpisodeDataset(fetch(zipped(source), tmp_path / "b", ignore=["data/img", "lost"]))[11]["step"] == 6
    assert "'lost' matches no file" in said() and "'data/img' matches no file" not in said()


@pytest.mark.parametrize("settings", [{"chunks": (4,)}, {"chunks": (4,), "shards": (12,)}])
def test_chunks_that_zarr_skipped_are_refused_with_a_remedy_that_works(settings, tmp_path, said, hub):
    sparse = {"data/reward": np.eye(12)[11], "data/level": np.repeat([3, 7, 7], 4)}
    source = save_zarr(
        tmp_path / "set/b.zarr", FEW | sparse, 3, every=False, reward=settings, level=settings | {"fill_value": 7}
    )
    assert_refused(source, tmp_path, r"reward/c/. is missing.*--fill-missing data/reward", fill_missing="level")
    hub.publish("lab/set", source.parent)
    for place in ("lab/set", zipped(shutil.copytree(source, tmp_path / "packed.zarr"))):
        store = fetch(place, tmp_path / "store", fill_missing=["data/reward", "level"], overwrite=True)
        batch = everything(store, Windows(context=0, actions="from", keep=["level"]))
        assert batch["rewards"].ravel().tolist() == sparse["data/reward"].tolist()
        assert batch["level"].ravel().tolist() == sparse["data/level"].tolist()
    assert "data/level lacks 2 of 3 chunks, read as its fill value 7" in said()


def test_fill_missing_is_only_for_the_arrays_of_a_buffer(tmp_path):
    assert_refused(
        write_zarr(tmp_path / "a", EPISODES), tmp_path, "'rewrd' names no array.*data/reward", fill_missing="rewrd"
    )
    source = writers.write_robomimic(tmp_path / "b", EPISODES)
    assert_refused(source, tmp_path, "is for zarr buffers, but this is robomimic", fill_missing="rewards")


def test_a_pickle_is_never_loaded(tmp_path, said):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    source = save_zarr(tmp_path / "b.zarr", FEW | {"data/info": np.ones(12)})
    for name in ("info", "action"):
        edit(source / f"data/{name}/.zarray", dtype="|O", compressor=None, filters=[{"id": "pickle"}])
        (source / f"data/{name}/0").write_bytes(pickle.dumps(Trap()))
    assert_refused(source, tmp_path, "'action': its codec 'pickle'")
    assert np.array_equal(frames_of(source, tmp_path, ignore=["action"]), FRAMES)
    assert "Leaving out info: its codec 'pickle'" in said() and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("codec", ["blosc", "lz4", "zstd", "gzip", "zlib", "bz2", "lzma"])
def test_a_chunk_that_is_cut_or_claims_too_much_is_named(codec, tmp_path):
    source = save_zarr(tmp_path / "b.zarr", FEW, action={"compressors": {"id": codec}})
    sound = (chunk := source / "data/action/0").read_bytes()
    chunk.write_bytes(numcodecs.get_codec({"id": codec}).encode(bytes(100_000)))
    assert_refused(source, tmp_path, "chunk data/action/0.*(claims|holds) more")
    chunk.write_bytes(sound[:-9])
    assert_refused(source, tmp_path, "chunk data/action/0")


def test_huge_claims_links_and_lost_metadata_are_refused(tmp_path):
    source = write_zarr(tmp_path / "set", EPISODES)
    sound = (chunk := source / "data/img/1.0.0.0").read_bytes()
    chunk.write_bytes(sound[:4] + struct.pack("<I", 2**31 - 99) + sound[8:])
    assert_refused(source, tmp_path, r"1\.0\.0\.0.*claims more")
    chunk.unlink()
    (tmp_path / "outside").write_bytes(sound)
    chunk.symlink_to(tmp_path / "outside")
    assert_refused(source, tmp_path, "leads outside")
    edit(source / "data/img/.zarray", chunks=[10**9, 16, 32, 3])
    assert_refused(source, tmp_path, "1 GiB a chunk")
    (source / "data/img/.zarray").unlink()
    assert_refused(source, tmp_path, "data/img has no .zarray")
    for hidden in list(source.rglob(".z*")):
        hidden.unlink()
    assert_refused(source, tmp_path, "hidden files")


def test_a_zip_is_not_unpacked_and_a_flipped_byte_in_it_is_named(tmp_path):
    folder = save_zarr(tmp_path / "b.zarr", FEW, img={"compressors": None})
    with ZipFile(source := tmp_path / "plain.zip", "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
        archive.writestr("../escaped/.zarray", "{}")
    assert np.array_equal(frames_of(source, tmp_path), FRAMES) and not (tmp_path.parent / "escaped").exists()
    data = bytearray(source.read_bytes())
    data[data.index(FRAMES[5:10].tobytes())] ^= 1
    source.write_bytes(data)
    assert_refused(source, tmp_path, r"chunk plain\.zip/data/img/1\.0\.0\.0: it is truncated or damaged")


def test_several_buffers_are_joined_and_the_hub_gives_only_the_needed_chunks(tmp_path, hub):
    first = save_zarr(tmp_path / "set/a.zarr", FEW)
    zipped(shutil.copytree(first, tmp_path / "set/b.zarr"))
    save_zarr(tmp_path / "set/test.zarr", FEW | {"data/img": FRAMES[::-1]})
    hub.publish("lab/set", tmp_path / "set")
    assert np.array_equal(frames_of("lab/set", tmp_path, episodes="1"), FRAMES[4:5])
    chunks = ["a.zarr/data/action/0", "a.zarr/data/img/0.0.0.0", "a.zarr/meta/episode_ends/0"]
    assert sorted(name for name in hub.downloads if "/.z" not in name) == chunks
    assert np.array_equal(frames_of(first.parent, tmp_path), np.concatenate([FRAMES, FRAMES]))
    assert np.array_equal(frames_of(first.parent, tmp_path, split="test"), FRAMES[::-1])
    save_zarr(tmp_path / "set/c.zarr", ARRAYS)
    assert_refused(first.parent, tmp_path, "differ in reward, state, terminated. Choose one with --subdir")


def test_a_cache_beside_other_data_is_not_read(tmp_path, said):
    writers.write_robomimic(tmp_path / "set", EPISODES)
    write_zarr(tmp_path / "set", EPISODES, zip=True)
    fetch(tmp_path / "set", tmp_path / "store")
    assert "Format: robomimic" in said() and "Leaving out buffer.zarr.zip" in said()


def test_one_long_episode_is_not_held(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.sources.files.views.BATCH_BYTES", 1 << 20)
    frames = np.broadcast_to(np.uint8(7), (640, 128, 128, 3))
    source = save_zarr(
        tmp_path / "b.zarr",
        {"data/img": frames[:16], "meta/episode_ends": np.array([640])},
        img={"chunks": (16, 128, 128, 3)},
    )
    edit(source / "data/img/.zarray", shape=frames.shape)
    for number in range(1, 40):
        shutil.copy(source / "data/img/0.0.0.0", source / f"data/img/{number}.0.0.0")
    tracemalloc.start()
    store = fetch(source, tmp_path / "store")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 2 and len(EpisodeDataset(store)) == 640


def test_without_zarr_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    source = write_zarr(tmp_path, EPISODES)
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert_refused(source, tmp_path, r'pip install "\.\[zarr\]"')
