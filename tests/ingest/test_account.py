"""Whatever `fetch` leaves out is named, and what it takes for a camera goes by type."""

import json
import os

import numpy as np
import pytest
from episodes import contents, everything, make_episodes, refused, run
from writers import save_table, step_rows, write_npz, write_video

from rl_prep import RlPrepError, Windows, fetch
from rl_prep.disk.manifest import read_manifest, seal
from rl_prep.sources.files.errors import reading


def left_out(store):
    return {name: entry.reason for entry in read_manifest(store).left_out for name in entry.names}


def warnings(caplog):
    return "\n".join(record.message for record in caplog.records if record.levelname == "WARNING")


@pytest.fixture
def source(tmp_path):
    folder = write_npz(tmp_path / "source", make_episodes((3, 4, 5)))
    write_video(folder / "renders/0.mp4", make_episodes([3])[0].frames)
    for name in ("README.md", "notes.yaml", "extra.npy"):
        (folder / name).write_text("text")
    return folder


def test_every_unused_file_is_named_and_a_video_is_a_warning(source, tmp_path, said, caplog):
    store = fetch(source, tmp_path / "store", episodes="0-1")
    assert left_out(store).keys() == {"renders/0.mp4", "notes.yaml", "extra.npy", "episode_2.npz"}
    assert all(name in said() for name in left_out(store))
    assert "renders/0.mp4" in warnings(caplog) and "episode_2" not in warnings(caplog)
    assert json.loads(run("inspect", store, "--json").stdout)["left_out"][-1]["kind"] == "file"


@pytest.mark.parametrize("pattern", ["renders", "*.mp4", "./renders/*", "0.mp4"])
def test_ignored_files_bring_no_warning_and_are_not_read(pattern, source, tmp_path, caplog):
    (source / "episode_1.npz").write_bytes(b"PK\3\4 broken")
    store = fetch(source, tmp_path / "store", ignore=[pattern, "episode_1.*"])
    assert everything(store)["episode"].unique().tolist() == [0, 2] and not warnings(caplog)
    assert left_out(store)["renders/0.mp4"] == left_out(store)["episode_1.npz"] == "ignored on request"


def test_a_pattern_that_matches_nothing_is_a_warning(source, tmp_path, caplog):
    fetch(source, tmp_path / "store", ignore="*.avi")
    assert "'*.avi' matches no file" in warnings(caplog)


def test_a_file_of_bounds_beside_the_steps_is_an_error(tmp_path):
    save_table(tmp_path / "source/steps.parquet", {"state": [0.0, 1, 2, 3], "action": [0, 1, 0, 1]})
    np.save(tmp_path / "source/episode_ends.npy", [2, 4])
    with refused(RlPrepError, match=r"(?s)episode_ends\.npy could be the episodes' bounds.*--ignore"):
        fetch(tmp_path / "source", tmp_path / "store")
    store = fetch(tmp_path / "source", tmp_path / "store", ignore="*.npy", alignment="from")
    assert len(everything(store)["index"]) == 4


def test_matrices_are_columns_and_depth_is_a_camera_whatever_their_first_values(tmp_path):
    depth = np.arange(3, dtype=np.uint16)[:, None, None] * np.full((8, 8), 900, np.uint16)
    arrays = {"state": np.zeros((3, 2)), "camera_intrinsics": np.ones((3, 3, 3), int), "depth_image": depth}
    np.savez(tmp_path / "e.npz", **arrays, camera_k=np.ones((3, 3, 3), np.uint8))
    store = fetch(tmp_path / "e.npz", tmp_path / "store")
    assert [camera.name for camera in read_manifest(store).store.cameras] == ["depth_image"]
    assert np.allclose(everything(store, Windows(context=0))["depth"][:, 0, 0], depth / 1000)
    with refused(RlPrepError, match="--column depth=none"):
        everything(store, Windows(keep="depth_image"))
    store = fetch(tmp_path / "e.npz", tmp_path / "columns", column="depth=none")
    assert np.array_equal(everything(store, Windows(context=0, keep="depth_image"))["depth_image"][:, 0], depth)


@pytest.mark.parametrize("white", [1, 255])
def test_float_frames_bring_a_warning_and_are_read_on_request(white, tmp_path, caplog):
    levels = np.array([0, 1, 51, 255])
    frames = np.broadcast_to((levels / (255 / white)).astype(np.float32)[:, None, None, None], (4, 4, 4, 3))
    np.savez(tmp_path / "e.npz", image=frames, state=np.zeros(4))
    assert "pixel_values" not in everything(fetch(tmp_path / "e.npz", tmp_path / "plain"))
    assert "--column frames=image" in warnings(caplog)
    store = fetch(tmp_path / "e.npz", tmp_path / "store", column="frames=image")
    assert everything(store, Windows(context=0))["pixel_values"][:, 0, 0, 0, 0].tolist() == levels.tolist()


@pytest.mark.parametrize("values", [(0.5, 200), (200, 0.5), (-1, 1), (0.5, np.nan)])
def test_float_frames_of_no_one_range_are_refused(values, tmp_path):
    np.savez(tmp_path / "e.npz", image=np.broadcast_to(np.array(values, "f4")[:, None, None, None], (2, 4, 4, 3)))
    with pytest.raises(RlPrepError, match=r"episode 0, step \d: its values run from"):
        fetch(tmp_path / "e.npz", tmp_path / "store", column="frames=image")


def test_a_file_is_called_damaged_only_when_it_is():
    for error, words in ((KeyError("features"), "not understood"), (EOFError(), "damaged"), (MemoryError(), "memory")):
        with pytest.raises(RlPrepError, match=words) as caught, reading("a.json"):
            raise error
        assert ("damaged" in str(caught.value)) == (words == "damaged")


@pytest.mark.parametrize("suffix", [b"parquet", b"csv"])
def test_a_file_name_that_is_not_utf_8_is_read(suffix, tmp_path):
    source = save_table(tmp_path / "source/t.parquet", step_rows(make_episodes()))
    if suffix == b"csv":
        source.write_text("state,action\n" + "1,2\n" * 27)
    os.rename(source, os.fsencode(source.parent) + b"/r\xe9gime." + suffix)
    store = fetch(source.parent, tmp_path / "store", alignment="from")
    assert len(everything(store)["index"]) == 27
    run("inspect", store)


def test_the_frame_rate_is_kept_and_leaves_the_fingerprint_alone(source, tmp_path):
    plain, timed = (read_manifest(fetch(source, tmp_path / str(fps), fps=fps)).store for fps in (None, 12.5))
    assert (plain.fps, timed.fps) == (None, 12.5) and plain.fingerprint == timed.fingerprint


def as_release_1_wrote(store, **changes):
    manifest = read_manifest(store)
    manifest.store = manifest.store.without_descriptions()
    for name, value in changes.items():
        setattr(manifest.store, name, value)
    (store / "manifest.json").write_bytes(seal(manifest))
    return contents(store)


@pytest.mark.parametrize("changes", [{}, {"alignment": "into"}])
def test_an_older_store_stands_however_it_would_be_read_today(changes, source, tmp_path, said):
    before = as_release_1_wrote(store := fetch(source, tmp_path / "out/store"), **changes)
    assert fetch(source, store) == store and "Nothing to do" in said()
    assert contents(store) == before and list(store.parent.iterdir()) == [store]


def test_offsets_in_a_table_are_not_taken_for_start_flags(tmp_path):
    source = save_table(tmp_path / "t.parquet", {"state": [0.0, 1, 2, 3], "episode_start": [0, 0, 2, 2]})
    with refused(RlPrepError, match=r"row 3.*not a flag.*--column episode_starts="):
        fetch(source, tmp_path / "store")
