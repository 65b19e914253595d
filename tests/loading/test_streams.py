"""order="streams"."""

import pytest
from episodes import as_lists, assert_resumes_on_other_ranks
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_prep import Critic, EpisodeDataset, Loader, RlPrepError, Transitions, Windows, build, shard

# Each with the steps from one sample to the next.
RECIPES = [(Windows(2, hop=3, pad=False), 3), (Transitions(), 1), (Transitions(rows="reward == 0"), 1), (Critic(), 1)]


@settings(max_examples=80)
@given(st.sampled_from(RECIPES), st.integers(1, 5), st.integers(1, 3), st.booleans(), st.booleans(), st.integers(0, 9))
def test_streams_match_the_loop(store, case, batch_size, ranks, shuffle, drop_last, seed):
    (recipe, hop), seen = case, []
    data = EpisodeDataset(store, recipe, resize=2)
    drop_last &= len(data) >= batch_size * ranks
    options = {"order": "streams", "shuffle": shuffle, "seed": seed, "drop_last": drop_last, "world_size": ranks}
    for rank in range(ranks):
        before = []
        for batch in as_lists(Loader(data, batch_size, rank=rank, **options)):
            now, repeats = list(zip(batch["episode"], batch["step"], strict=True)), batch.get("repeat")
            for place, (episode, step) in enumerate(now):
                follows = place < len(before) and before[place] == (episode, step - hop)
                if repeats and repeats[place]:
                    assert not batch["continues"][place]
                    continue
                seen.append(batch["index"][place])
                is_moved = ranks > 1 and not shuffle and len(now) < batch_size  # in evaluation's last batches
                assert batch["continues"][place] == follows or (is_moved and not batch["continues"][place])
            before = now
    assert len(set(seen)) == len(seen) == len(data) - drop_last * (len(data) % (batch_size * ranks))


def test_a_place_walks_through_whole_episodes(store):
    batches = as_lists(Loader(EpisodeDataset(store, Windows(0)), 3, order="streams", seed=1))
    line = [(batch["episode"][at], batch["step"][at]) for at in range(3) for batch in batches]
    order = list(dict.fromkeys(episode for episode, _ in line))
    lengths = dict(enumerate((7, 2, 3, 4, 5, 12)))
    assert line == [(episode, step) for episode in order for step in range(lengths[episode])] and order != sorted(order)


def test_streams_resume_on_other_ranks(crafter, tmp_path):
    dataset = build(crafter, tmp_path / "set", Windows(7, hop=8))
    assert_resumes_on_other_ranks(shard(dataset, tmp_path / "compact", compact=True, resize=2), order="streams")
    with pytest.raises(RlPrepError, match="order='streams'"):
        Loader(dataset).load_state_dict(Loader(dataset, order="streams").state_dict())


def test_what_streams_cannot_serve(store, tmp_path):
    for options in ({"weights": "step"}, {"sample_by": "episode"}):
        with pytest.raises(RlPrepError, match="once and in order"):
            Loader(store, order="streams", **options)
    with pytest.raises(RlPrepError, match="cannot apply order"):
        Loader(shard(store, tmp_path / "ready"), order="streams")
