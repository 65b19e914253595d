"""Joined steps, extras, stacks and goals for actors: the worked examples, and each against a slow loop."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
import writers
from episodes import PAD, Episode, assert_same, everything, frame, read_off, run
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from varied import EPISODES, LACKS, batch_of, stored

from rl_prep import EpisodeDataset, Goals, Loader, RlPrepError, Transitions, Windows, build, fetch, shard
from rl_prep.recipes import window_extras
from rl_prep.recipes.window_extras import EXTRAS

A = {"observations": [[10.0], [11], [12], [13]], "actions": [1, 2, 3], "rewards": [0.0, 5, 1]}


def from_arrays(folder, arrays):
    np.savez(folder / "episode.npz", **arrays)
    return fetch(folder / "episode.npz", folder / "store")


def stacks(frames):
    """The [episode, state] of each frame in stacks [B, 3N, H, W]."""
    return read_off(frames.unflatten(1, (-1, 3)))


@pytest.fixture(scope="module")
def a(tmp_path_factory):
    """Episode A, with columns that are named like keys of the new options."""
    others = {"returns": np.arange(4.0), "subgoals": np.arange(4.0), "actor_goals": np.arange(4.0)}
    arrays = A | others | {"terminations": [False, False, True], "desired_goal": np.full((4, 1), 12.0)}
    return from_arrays(tmp_path_factory.mktemp("a"), arrays)


def test_joined_steps_of_the_worked_example(a):
    last = everything(a, Windows(1, 2, pad_action=-1, join_steps=True, extra=["action_valid"]))
    assert last["observations"][-1].tolist() == [[11], [13]]
    assert last["actions"][-1].tolist() == [[-1, 1], [2, 3]] and last["input_ids"] is last["actions"]
    assert last["rewards"][-1].tolist() == [0, 6]
    assert last["action_valid"][-1].tolist() == [[False, True], [True, True]]


def test_extras_of_the_worked_example(a):
    batch = everything(a, Windows(4, extra=EXTRAS))
    assert {name: (batch[name][-1].tolist(), batch[name].dtype) for name in EXTRAS} == {
        "action_valid": ([0, 0, 1, 1, 1], torch.bool),
        "is_first": ([0, 1, 0, 0, 0], torch.bool),
        "is_last": ([0, 0, 0, 0, 1], torch.bool),
        "is_terminal": ([0, 0, 0, 0, 1], torch.bool),
        "returns": ([0, 6, 6, 1, 0], torch.float32),
        "timesteps": ([0, 0, 1, 2, 3], torch.int64),
    }
    assert batch.keys() - everything(a, Windows(4)).keys() == set(EXTRAS) - {"action_valid"}


def slow_slot(episode, own, state, stride, side, join):
    steps = range(state - stride, state) if side == "into" else range(state, state + stride)
    real = state in own
    steps = [step if real and 0 <= step < episode.steps else None for step in steps]
    actions = [-3 if step is None else episode.actions[step] for step in steps]
    nearest = -1 if side == "into" else 0
    return {
        "actions": actions if join else actions[nearest],
        "action_valid": [step is not None for step in steps] if join else steps[nearest] is not None,
        "rewards": sum(episode.rewards[step] for step in steps if step is not None),
        "is_first": state == own[0],
        "is_last": state == own[-1],
        "is_terminal": real and episode.terminal and state == episode.steps,
        "returns": sum(episode.rewards[state:]) if real else 0,
        "timesteps": own.index(state) if real else 0,
    }


@given(
    EPISODES,
    LACKS,
    st.booleans(),
    st.integers(0, 3),
    st.integers(1, 4),
    st.sampled_from(["into", "from"]),
    st.booleans(),
)
def test_windows_equal_a_slow_loop(episodes, lacks, into, context, stride, side, join):
    refused = {"is_terminal"} if lacks == "last" else set()
    recipe = Windows(context, stride, pad_action=-3, actions=side, join_steps=join, extra=sorted({*EXTRAS} - refused))
    batch, expected = batch_of(episodes, lacks, recipe, into), []
    for episode in episodes:
        for target in (own := oracle.states(episode, lacks)):
            states = range(target - context * stride, target + 1, stride)
            slots = [slow_slot(episode, own, state, stride, side, join) for state in states]
            expected.append({name: [slot[name] for slot in slots] for name in slots[0]})
    for name in expected[0].keys() - refused:
        assert batch[name].tolist() == [sample[name] for sample in expected], name


def test_returns_do_not_depend_on_the_size_of_a_block(monkeypatch, tmp_path):
    episodes = [Episode(id, [1.0 + step for step in range(steps)], True) for id, steps in enumerate([1, 8, 1, 1, 1, 3])]
    monkeypatch.setattr(window_extras, "_BLOCK_ROWS", 3)
    batch = everything(stored(tmp_path, episodes), Windows(0, extra=["returns"]))
    assert batch["returns"][:, 0].tolist() == [sum(e.rewards[t:]) for e in episodes for t in range(e.steps + 1)]


def test_terminals_inside_an_episode_are_marked_and_end_no_return(tmp_path):
    arrays = {"observations": np.arange(8.0)[:, None], "actions": np.zeros((8, 2)), "rewards": np.ones(8)}
    arrays |= {"terminals": np.array([0, 1, 1, 0, 0, 0, 1, 1], bool), "timeouts": np.arange(8) % 4 == 3}
    store = fetch(writers.save_hdf5(tmp_path / "maze.hdf5", arrays), tmp_path / "store")
    batch = everything(store, Windows(0, extra=EXTRAS))
    assert batch["is_terminal"][:, 0].tolist() == [0, 0, 1, 1, 0, 0, 0, 1]
    assert batch["returns"][:, 0].tolist() == [4, 3, 2, 1] * 2


def test_building_says_what_is_left_out(a, tmp_path, said):
    for number, recipe in enumerate([Windows(1, 2, join_steps=True), Windows(0, 2), Windows(1, extra=EXTRAS)]):
        build(a, tmp_path / str(number), recipe)
    assert "of its stride" not in said() and "terminal state" not in said()
    build(a, tmp_path / "strided", Windows(1, 2))
    assert "one of the 2 actions of its stride" in said()
    cut = fetch(writers.write_episode_table(tmp_path / "source", [Episode(0, [1.0, 2.0], True)]), tmp_path / "cut")
    with pytest.raises(RlPrepError, match="No frame shows the terminal state of 1 of 1"):
        build(cut, tmp_path / "flags", Windows(1, extra=["is_terminal"]))


def test_the_stack_of_the_worked_example(a):
    batch = everything(a, Transitions(stack=3))
    assert [batch[key][1].tolist() for key in ("observations", "next_observations")] == [[10, 10, 11], [10, 11, 12]]


def slow_stack(episode, lacks, state, stack):
    own = oracle.states(episode, lacks)
    states = [max(state - back, own[0]) for back in reversed(range(stack))]
    return [[episode.id, state] if state in own else PAD for state in states]


@given(EPISODES, LACKS, st.booleans(), st.integers(2, 4), st.integers(1, 3))
def test_stacked_transitions_equal_a_slow_loop(episodes, lacks, into, stack, n_step):
    plain, batch = (batch_of(episodes, lacks, Transitions(n_step, stack=size), into) for size in (1, stack))
    by_id = {episode.id: episode for episode in episodes}
    steps = [sample["observations"] for sample in oracle.transitions(episodes, lacks)]
    ends = {e.id: e.steps if e.terminal else oracle.states(e, lacks)[-1] for e in episodes}
    for key, ahead in (("observations", 0), ("next_observations", n_step)):
        assert stacks(batch[key]) == [slow_stack(by_id[e], lacks, min(t + ahead, ends[e]), stack) for e, t in steps]
        del batch[key], plain[key]
    assert_same(batch, plain)


@given(EPISODES, LACKS, st.booleans(), st.integers(1, 3), st.integers(1, 4), st.sampled_from(["her", "ogbench"]))
def test_goals_for_actors_equal_a_slow_loop(episodes, lacks, into, stack, ahead, convention):
    by_id = {episode.id: episode for episode in episodes}
    recipe = Goals("future=0.5,random=0.3,current=0.2", convention, gamma=0.5)
    options = {"actor_mix": "future=0.5,random=0.5", "subgoal_steps": ahead, "stop_on_success": True, "stack": stack}
    plain, batch = (batch_of(episodes, lacks, one, into) for one in (recipe, replace(recipe, **options)))
    assert batch.keys() - plain.keys() == {"actor_goals", "low_goals", "subgoals"}
    for key in plain.keys() - {"observations", "next_observations", "goals", "discounts"}:
        assert torch.equal(batch[key], plain[key]), key
    assert torch.equal(batch["discounts"], plain["discounts"] * (plain["rewards"] < 0))
    seen = {key: stacks(value) for key, value in batch.items() if value.ndim == 4}
    for place, sample in enumerate(oracle.goals(episodes, lacks, plain, convention)):
        (id, step), actor = sample["observations"], seen["actor_goals"][place][-1]
        low = min(step + ahead, oracle.states(by_id[id], lacks)[-1])
        sub = min(step + ahead, actor[1]) if actor[0] == id and actor[1] > step else low
        wanted = sample | {"actor_goals": actor, "low_goals": [id, low], "subgoals": [id, sub]}
        for key, values in seen.items():
            assert values[place] == slow_stack(by_id[wanted[key][0]], lacks, wanted[key][1], stack), key


def test_actor_goals_follow_their_own_mix_and_draws(a):
    dataset = EpisodeDataset(a, Goals("future=1", actor_mix="future=0.6,current=0.4"))
    firsts = [dataset.set_epoch(epoch) or dataset[0] for epoch in range(600)]
    pairs = np.array([[sample[key].item() for key in ("goals", "actor_goals")] for sample in firsts])
    shares = [[np.mean((pairs == [goal, actor]).all(1)) for actor in (10, 11, 12, 13)] for goal in (11, 12, 13)]
    np.testing.assert_allclose(shares, np.outer([1 / 3] * 3, [0.4, 0.2, 0.2, 0.2]), atol=0.04)


def test_success_is_judged_on_the_newest_state_and_outside_goals_are_repeated(a, tmp_path):
    np.savez(tmp_path / "pool.npz", observations=[[77.0]])
    recipe = Goals("rollout=1", gamma=0.5, goal_pool=tmp_path / "pool.npz", actor_mix="pool=1", stack=2)
    batch = everything(a, replace(recipe, stop_on_success=True, subgoal_steps=2))
    assert batch["goals"].tolist() == [[12, 12]] * 3 and batch["actor_goals"].tolist() == [[77, 77]] * 3
    assert batch["next_observations"].tolist() == [[10, 11], [11, 12], [12, 13]]
    assert batch["subgoals"].tolist() == batch["low_goals"].tolist() == [[11, 12], [12, 13], [12, 13]]
    assert batch["rewards"].tolist() == [-1, 0, -1] and batch["discounts"].tolist() == [0.5, 0, 0]
    own = replace(recipe, stop_on_success=True, reward_fn=lambda got, goal, _: (got[:, 0], (got < goal).all(1)))
    assert everything(a, own)["discounts"].tolist() == [0, 0.5, 0]


def test_stacked_pictures_of_a_sampler_are_normalized_frame_by_frame(store):
    def sampler(count, rng):
        return {"image": np.stack([frame(42, 7)] * count)}

    recipe = Goals("final=1", goal_sampler=sampler, actor_mix="pool=1")
    one, two = (everything(store, replace(recipe, stack=n), dtype=torch.float32, normalize="imagenet") for n in (1, 2))
    assert torch.equal(two["actor_goals"], one["actor_goals"].repeat(1, 2, 1, 1))
    assert torch.equal(two["goals"][:, 3:], one["goals"])


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (Windows, {"extra": ["return"]}, "--extra must be one of action_valid"),
        (Windows, {"extra": ["returns"], "keep": ["returns"]}, "--extra adds that key"),
        (Transitions, {"stack": 0}, "--stack must be a whole number of at least 1"),
        (Goals, {"subgoal_steps": 0}, "--subgoal-steps must be"),
        (Goals, {"subgoal_steps": 1, "keep_exact": ["subgoals"]}, "--subgoal-steps adds that key"),
        (Goals, {"actor_mix": "final=1", "keep_with_action": ["actor_goals"]}, "--actor-mix adds that key"),
        (Goals, {"actor_mix": "final=1,next=1"}, "shares of --actor-mix add up to 2"),
        (Goals, {"actor_mix": "geometric=1", "gamma": 1}, "--gamma below 1"),
        (Goals, {"actor_mix": "pool=1"}, "needs --goal-pool"),
    ],
)
def test_bad_options_write_nothing(recipe, options, message, a, tmp_path):
    with pytest.raises(RlPrepError) as raised:
        build(a, tmp_path / "out", recipe(**options))
    assert message in raised.value.args[0] and not (tmp_path / "out").exists()


def test_options_refuse_a_store_that_lacks_what_they_need(store, tmp_path):
    bare = from_arrays(tmp_path, {"observations": A["observations"], "terminations": np.arange(4) == 3})
    for options in ({"extra": ["returns"]}, {"extra": ["action_valid"]}, {"join_steps": True}):
        with pytest.raises(RlPrepError, match="the store has n"):
            everything(bare, Windows(**options))
    with pytest.raises(RlPrepError, match=r"`actor_mix` leaves 0\.5 to rollout"):
        everything(store, Goals(actor_mix="future=0.5"))


def test_a_kept_column_may_have_the_name_of_a_key_that_is_not_asked_for(a):
    assert everything(a, Windows(0, keep=["returns"], extra=["is_last"]))["returns"][:, 0].tolist() == [0, 1, 2, 3]
    batch = everything(a, Goals(keep=["subgoals", "actor_goals"]))
    assert batch["subgoals"].tolist() == batch["actor_goals"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("obs", ["image", "state"])
@pytest.mark.parametrize(
    ("command", "recipe"),
    [
        (
            f"build-windows --context 2 --stride 2 --join-steps --extra {' --extra '.join(EXTRAS)}",
            Windows(2, 2, join_steps=True, extra=EXTRAS),
        ),
        ("build-transitions --stack 3", Transitions(stack=3)),
        (
            "build-goals --stack 2 --mix next=1 --actor-mix final=1 --subgoal-steps 2 --stop-on-success",
            Goals("next=1", stack=2, actor_mix="final=1", subgoal_steps=2, stop_on_success=True),
        ),
    ],
)
def test_commands_shards_and_reports(command, recipe, obs, store, tmp_path):
    run(*command.split(), store, "--obs", obs, "-o", tmp_path / "set")
    expected = everything(store, replace(recipe, obs=[obs]))
    shard(tmp_path / "set", tmp_path / "compact", compact=True)
    assert_same(everything(tmp_path / "compact"), expected)
    shard(tmp_path / "set", tmp_path / "ready", batch_size=len(expected["index"]), dtype="uint8")
    (batch,) = Loader(tmp_path / "ready")
    assert_same({name: value[batch["index"].argsort()] for name, value in batch.items()}, expected)
    for folder in ("set", "ready"):
        run("inspect", tmp_path / folder)
        for name in ("sheet.png", "play.gif"):
            run("preview", tmp_path / folder, "-o", tmp_path / name)
    assert Image.open(tmp_path / "play.gif").width == 328  # one frame or plot, and not a strip of channels


def test_a_card_shows_each_frame_of_a_stack(store):
    recipe = Goals("next=1", stack=2, actor_mix="final=1", subgoal_steps=2)
    (card,) = recipe.cards({name: value[1].numpy() for name, value in everything(store, recipe).items()})
    shown = [read_off(tile)[1] for panel in card.panels for tile in panel.tiles.values()]
    assert shown == [0, 1, 1, 2, 1, 2, 5, 6, 2, 3, 2, 3]
    assert [panel.caption[0] for panel in card.panels[7::2]] == ["actor goal", "low goal", "subgoal"]


def test_sums_and_stacks_are_of_scaled_values_and_success_is_not(a):
    batch = everything(a, Windows(1, 2, join_steps=True, extra=["returns"], scale={"reward": "minmax"}))
    np.testing.assert_allclose(batch["rewards"][-1], [-1, 0.4], atol=1e-6)  # the rewards are -1, 1 and -0.6
    np.testing.assert_allclose(batch["returns"][:, -1], [-0.6, 0.4, -0.6, 0], atol=1e-6)
    recipe = Goals("final=1", tolerance=0.9, actor_mix="rollout=1", subgoal_steps=1, stack=2)
    plain, scaled = everything(a, recipe), everything(a, replace(recipe, scale={"state": "minmax"}))
    assert scaled["rewards"].tolist() == [-1, -1, 0]
    for key in ("observations", "next_observations", "goals", "actor_goals", "low_goals", "subgoals"):
        np.testing.assert_allclose(scaled[key], (plain[key] - 11.5) / 1.5, atol=1e-6)
