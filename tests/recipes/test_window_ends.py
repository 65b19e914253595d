"""--pad-end and --hop."""

from collections import Counter

import oracle
import pytest
import torch
from episodes import assert_same, everything, run
from hypothesis import given, settings
from hypothesis import strategies as st
from varied import EPISODES, LACKS, batch_of

from rl_prep import Loader, RlPrepError, Windows, build, shard


@settings(max_examples=150)
@given(EPISODES, LACKS, st.integers(0, 3), st.integers(1, 4), st.data())
def test_windows_match_the_loop(episodes, lacks, context, stride, data):
    pad, pad_end = data.draw(st.tuples(st.booleans(), st.booleans()))
    hop, actions = data.draw(st.none() | st.integers(1, 4)), data.draw(st.sampled_from(["into", "from"]))
    recipe = Windows(context, stride, pad, -1, actions, pad_end=pad_end, hop=hop)
    if expected := oracle.windows(episodes, lacks, context, stride, pad, actions, -1, pad_end, hop):
        oracle.check(batch_of(episodes, lacks, recipe), expected)
    else:
        with pytest.raises(RlPrepError, match="Lower `context`"):
            batch_of(episodes, lacks, recipe)


@given(EPISODES, st.integers(0, 4), st.integers(1, 4))
def test_each_row_stands_in_each_slot_once(episodes, context, stride):
    batch = batch_of(episodes, None, Windows(context, stride, obs="state", pad_end=True))
    rows = Counter((episode.id, step) for episode in episodes for step in range(episode.steps + 1))
    for slot in range(context + 1):
        assert Counter(map(tuple, batch["observations"][:, slot][batch["valid"][:, slot]].tolist())) == rows


def test_the_worked_examples(worked, tmp_path):
    run("build-windows", worked, "-o", tmp_path / "ends", "--context", 2, "--pad-end", "--episodes", 0)
    batch = everything(tmp_path / "ends")
    assert batch["observations"][-3:].tolist() == [[11, 12, 13], [12, 13, 0], [13, 0, 0]]
    assert batch["step"].tolist() == [0, 1, 2, 3, 3, 3] and batch["valid"][-1].tolist() == [True, False, False]
    assert batch["rewards"][-2:].tolist() == [[5, 1, 0], [1, 0, 0]]
    run("build-windows", worked, "-o", tmp_path / "hops", "--context", 2, "--hop", 3, "--episodes", 0)
    assert everything(tmp_path / "hops")["observations"].tolist() == [[10, 11, 12], [13, 0, 0]]


@pytest.mark.parametrize("options", [{"pad_end": True, "stride": 2}, {"hop": 3}])
def test_shards_blocks_and_previews_have_the_same_windows(options, doom, tmp_path):
    dataset = build(doom, tmp_path / "set", Windows(3, **options))
    expected = everything(dataset, resize=8)
    assert_same(everything(shard(dataset, tmp_path / "compact", compact=True, resize=8)), expected)
    ready = shard(dataset, tmp_path / "ready", resize=8, dtype="uint8", shuffle=False, batch_size=1000)
    assert_same(next(iter(Loader(ready))), expected)
    for batch in Loader(dataset, 8, resize=8, dtype="uint8", order="blocks", pool="40kB", cache=0):
        assert torch.equal(batch["pixel_values"], expected["pixel_values"][batch["index"]])
    for folder, file in ((dataset, "a.png"), (ready, "b.png"), (ready, "c.gif")):
        run("preview", folder, "-o", tmp_path / file)
