import pytest
from episodes import everything, make_episodes, read_off
from writers import write_crafter, write_lerobot, write_npz

from rl_prep import Windows, fetch


@pytest.mark.parametrize("write", [write_npz, write_crafter, lambda *own: write_lerobot(*own, codec=None, each=1)])
def test_the_frames_of_many_small_files_share_a_few(write, tmp_path):
    store = fetch(write(tmp_path / "source", make_episodes([2, 3, 4] * 30)), tmp_path / "store", workers=1)
    assert 8 <= len(list((store / "frames/0").glob("0*"))) <= 17
    batch = everything(store, Windows(context=0))
    places = [list(place) for place in zip(batch["episode"].tolist(), batch["step"].tolist(), strict=True)]
    assert read_off(batch["pixel_values"][:, 0]) == places and len(places) >= 270
