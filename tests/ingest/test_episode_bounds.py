"""Where episodes end and what their ends mean: tested against the data, and asked where that shows a doubt."""

import json

import numpy as np
import pytest
from episodes import encode, everything, frame, make_episodes, read_off, refused, run
from walks import end_to_end, fetch_and_answer, make_walks, transitions_of, true_transitions, with_late_resets
from writers import save_arrays, save_table, write_video
from writers_webdataset import save_tar

import rl_prep
from rl_prep import RlPrepError, Transitions, Windows, fetch
from rl_prep.disk.folder import Folder
from rl_prep.sets.store import open_store


@pytest.fixture
def get(tmp_path):
    def get(arrays, name="log.npz", **options):
        if name.endswith(".parquet"):
            source = save_table(tmp_path / name, {key: np.asarray(own).tolist() for key, own in arrays.items()})
        else:
            source = save_arrays(tmp_path / name, arrays)
        return fetch(source, tmp_path / "store", overwrite=True, **options)

    return get


def ends(store):
    """Each episode's rows, and whether it is terminal."""
    episodes = open_store(Folder(store)).set.episodes
    return list(zip(episodes.lengths.tolist(), episodes.terminal.tolist(), strict=True))


def triples(store):
    batch = everything(store, Transitions())
    keys = ("observations", "actions", "next_observations")
    return list(zip(*(batch[key].flatten().tolist() for key in keys), strict=True))


def findings(store):
    return {found["kind"]: found["remedy"] for found in json.loads(run("inspect", store, "--json").stdout)["findings"]}


def without_flags(walks, **columns):
    kept = [{name: walk.steps()[name] for name in ("obs", "action", "reward")} for walk in walks]
    return end_to_end(
        [own | {name: make(at, len(own["obs"])) for name, make in columns.items()} for at, own in enumerate(kept)]
    )


@pytest.mark.parametrize("name", ["log.npz", "log.h5", "log.parquet"])
def test_a_files_type_is_no_basis_for_its_alignment(get, name):
    rows = {"obs": [0.5, 1.5, 2.5, 3.5, 4.5, 5.5], "action": [1, 2, 3, 4, 5, 6]}
    with pytest.raises(RlPrepError) as asked:
        get(rows, name)
    assert "from:  0.5  --action 1-->  1.5" in str(asked.value) and "into:  0.5  --action 2-->  1.5" in str(asked.value)
    assert triples(get(rows, name, alignment="into"))[0] == (0.5, 2, 1.5)


def test_random_arrays_with_one_more_observation_need_no_option(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(30):
        arrays = {"obs": rng.random((21, 3)), "action": rng.random((20, 2)), "level": rng.integers(0, 2, 21)}
        save_arrays(tmp_path / f"source/{number}.npz", arrays)
    assert ends(store := fetch(tmp_path / "source", tmp_path / "store")) == [(21, False)] * 30
    assert findings(store).keys() <= {"reset_frame"}  # which judges each episode alone, and so meets with chance


def test_a_late_reset_is_mended_and_found_in_a_store_that_has_it(get, said):
    walks = make_walks()
    assert transitions_of(get(arrays := end_to_end(with_late_resets(walks)))) == true_transitions(walks)
    assert "It is read as with --autoreset next-step" in said()
    assert "--autoreset next-step" in findings(get(arrays, autoreset="none", alignment="from"))["late_reset"]


def test_a_stated_autoreset_needs_no_evidence(get):
    rows = {"obs": [10.0, 11, 12, 20, 21, 22], "action": [1, 2, 3, 4, 5, 6], "terminated": [0, 1, 0, 0, 1, 0]}
    assert triples(get(rows, autoreset="next-step")) == [(10, 1, 11), (11, 2, 12), (20, 4, 21), (21, 5, 22)]


def test_a_last_row_that_shows_the_reset_is_a_question(get):
    walks = make_walks()
    episodes = [walk.steps("into") for walk in walks]
    for episode, following in zip(episodes, walks[1:], strict=False):
        episode["obs"] = np.vstack([episode["obs"][:-1], following.states[:1]])
    with refused(RlPrepError, match=r"(?s)shows the reset.*--autoreset same-step"):
        get(end_to_end(episodes), alignment="into")
    assert [rows for rows, _ in ends(get(end_to_end(episodes), alignment="into", autoreset="same-step"))] == [
        len(walk) - 1 for walk in walks
    ]


def test_bounds_under_an_unknown_name_are_asked_about_and_found_in_a_store(get):
    walks = make_walks()
    arrays = without_flags(walks, lap=lambda at, rows: np.full(rows, at), gear=lambda _, rows: np.arange(rows) // 5)
    with refused(RlPrepError, match=r"(?s)'lap' marks those places.*lap around.*--column episode=lap"):
        get(arrays)
    store = get(arrays, column="episode=lap")
    assert [rows for rows, _ in ends(store)] == list(map(len, walks)) and not findings(store)
    assert "--column episode=lap" in findings(get(arrays, set="bounds=whole", alignment="from"))["hidden_bounds"]


def test_frames_alone_show_hidden_bounds(get):
    places = [(lap, step) for lap in (11, 77, 22, 88) for step in range(10)]
    arrays = {"image": np.stack([frame(*place) for place in places]), "lap": [lap for lap, _ in places]}
    with refused(RlPrepError, match="--column episode=lap"):
        get(arrays)


def test_a_column_that_changes_without_a_jump_is_no_reason_to_ask(get):
    arrays = without_flags(make_walks(lengths=[120]), phase=lambda _, rows: np.arange(rows) // 20)
    assert ends(get(arrays)) == [(120, False)]


def test_files_that_cut_through_an_episode_are_a_question(tmp_path):
    walks = make_walks(lengths=[40] * 6)
    arrays = end_to_end([walk.steps() for walk in walks])
    for name, rows in zip("abc", np.split(np.arange(240), [60, 140]), strict=True):
        save_arrays(tmp_path / f"source/{name}.npz", {key: own[rows] for key, own in arrays.items()})
    (question,) = fetch_and_answer(tmp_path / "source", tmp_path / "store")
    assert "runs on into the next" in question
    assert transitions_of(tmp_path / "store") == true_transitions(walks, "last")


@pytest.mark.parametrize("ticks", [[0, 1, 2, 63, 64, 65], [0.0, 0.1, 0.2, 0.0, 0.1, 0.2]])
def test_a_pause_or_a_restart_of_the_clock(get, ticks):
    rows = {"time": ticks, "obs": [0.5] * 6}
    with refused(RlPrepError, match=r"(?s)pauses, skips or restarts in 1 place.*--set gaps=end.*gaps=ignore"):
        get(rows, "log.parquet")
    assert ends(get(rows, "log.parquet", set="gaps=end")) == [(3, False)] * 2
    assert "--set gaps=end" in findings(get(rows, "log.parquet", set="gaps=ignore"))["gaps"]


def test_a_clock_is_known_without_its_name_and_may_jitter(get):
    beat = np.arange(40) / 30 + np.random.default_rng(0).uniform(0, 0.008, 40)
    assert ends(get({"obs": np.zeros(40), "zeit": beat})) == [(40, False)]
    with refused(RlPrepError, match="--column time=zeit"):
        get({"obs": np.zeros(40), "zeit": beat + 5 * (np.arange(40) >= 25)})


@pytest.mark.parametrize(
    ("lengths", "terminal"),
    [([200] * 10, [False] * 10), ([9, 4, 9, 9], [False, True, False, False]), ([9, 4, 9], [True] * 3)],
)
def test_a_lone_flag_is_a_time_out_on_three_longest_episodes(get, lengths, terminal):
    done = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    rows = {"obs": np.zeros(len(done)), "done": done}
    assert ends(get(rows)) == list(zip(lengths, terminal, strict=True))
    assert all(is_terminal for _, is_terminal in ends(get(rows, done="terminal")))


@pytest.mark.parametrize("name", ["maze.npz", "maze.parquet"])
def test_flags_that_stay_set_end_nothing_in_any_wrapping(get, name):
    flags = {"terminals": [0, 1, 1, 1, 0, 1, 1, 0], "timeouts": [0, 0, 0, 1, 0, 0, 0, 1]}
    store = get({"observations": np.zeros((8, 2)), "actions": np.ones(8), "rewards": np.ones(8)} | flags, name)
    assert [rows for rows, _ in ends(store)] == [4, 4]


def test_a_guessed_environment_can_be_overruled(get):
    rows = {"obs": [0.0, 1, 2, 3], "worker_id": [0, 1, 0, 1]}
    assert everything(get(rows, "log.parquet"), Windows(0))["observations"].flatten().tolist() == [0, 2, 1, 3]
    store = get(rows, "log.parquet", column="environment=none")
    assert everything(store, Windows(0))["observations"].flatten().tolist() == [0, 1, 2, 3] and len(ends(store)) == 1


def test_only_numbered_pieces_of_one_table_go_on(tmp_path):
    for folder, name in (("runs", "run_{}"), ("pieces", "train-0000{}-of-00003")):
        for number in range(3):
            save_table(tmp_path / folder / f"{name.format(number)}.parquet", {"episode": [0, 0], "obs": [0.5, 0.5]})
    assert len(ends(fetch(tmp_path / "runs", tmp_path / "a"))) == 3
    assert len(ends(fetch(tmp_path / "pieces", tmp_path / "b"))) == 1


def test_end_flags_cut_within_one_row_of_lists(get):
    row = {
        "observations": [[0.0, 1, 2, 10, 11]],
        "actions": [[1, 2, 3, 4, 5]],
        "rewards": [[0] * 5],
        "dones": [[0, 0, 1, 0, 1]],
    }
    assert ends(get(row, "log.parquet")) == [(3, True), (2, True)]


def test_arrays_with_an_axis_of_episodes(get):
    arrays = {"obs": [[[0.0], [1], [2]], [[10], [11], [12]]], "action": [[5, 6], [8, 9]]}
    assert triples(get(arrays)) == [(0, 5, 1), (1, 6, 2), (10, 8, 11), (11, 9, 12)]
    films = np.stack([[frame(episode, step) for step in range(3)] for episode in range(2)])
    batch = everything(get({"video": films, "action": arrays["action"]}), Transitions())
    assert read_off(batch["observations"]) == [[0, 0], [0, 1], [1, 0], [1, 1]]


def test_axes_that_the_data_does_not_tell_are_a_question(get):
    rng = np.random.default_rng(0)
    arrays = {"obs": rng.random((4, 6, 3)), "action": rng.random((4, 6, 2)), "reward": rng.random((4, 6))}
    with refused(RlPrepError, match=r"(?s)--axes episode,step.*--axes step,env"):
        get(arrays)
    assert ends(get(arrays, axes="episode,step", alignment="from")) == [(6, False)] * 4
    assert ends(get(arrays, axes="step,env", alignment="from")) == [(4, False)] * 6


def test_ready_made_windows_are_a_question(get):
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(24.0).reshape(12, 2), 4, 0).transpose(0, 2, 1)
    with pytest.raises(RlPrepError, match="ready-made windows"):
        get({"state": np.arange(9.0), "action": windows})


def tar_of(path, keys, **fields):
    members = []
    for at, key in enumerate(keys):
        about = {name: own[at] for name, own in fields.items()}
        members += [(f"{key}.png", encode(frame(0, about["place"]))), (f"{key}.json", json.dumps(about).encode())]
    return save_tar(path, members)


def test_a_tar_that_is_sorted_by_name_is_put_in_order(tmp_path):
    keys = sorted(map(str, range(12)))
    source = tar_of(tmp_path / "a.tar", keys, place=list(map(int, keys)), done=[key == "11" for key in keys])
    batch = everything(store := fetch(source, tmp_path / "store"), Windows(0))
    assert read_off(batch["pixel_values"][:, 0]) == [[0, step] for step in range(12)] and len(ends(store)) == 1


def test_a_tar_whose_order_nothing_gives_is_a_question(tmp_path):
    with refused(RlPrepError, match=r"(?s)ready-made windows.*--column step=json\.place"):
        fetch(tar_of(tmp_path / "a.tar", ["f3a1", "0b7c", "e9d2"], place=[6, 0, 3]), tmp_path / "store")


def test_a_time_limit_that_no_column_marks_is_a_question(tmp_path):
    """As in D4RL's files without `timeouts`."""
    walks = make_walks(lengths=[25, 25, 14, 25, 25, 25, 9, 25])
    for walk in walks:
        walk.terminal = len(walk) < 25
    steps = end_to_end([walk.steps() for walk in walks])
    names = {"observations": "obs", "actions": "action", "rewards": "reward", "terminals": "terminated"}
    source = save_arrays(tmp_path / "log.h5", {name: steps[own] for name, own in names.items()})
    (question,) = fetch_and_answer(source, tmp_path / "store")
    assert "--set time_limit=25" in question
    assert transitions_of(tmp_path / "store") == true_transitions(walks, lacks="last")
    joined = fetch(source, tmp_path / "joined", set={"bounds": "marked"})
    assert "--set time_limit=25" in findings(joined)["hidden_bounds"]


def test_python_is_given_the_call_for_each_answer(get, tmp_path):
    with pytest.raises(RlPrepError) as asked:
        get({"obs": [0.5, 1.5, 2.5], "action": [1, 2, 3]})
    assert "rl-prep fetch" not in str(asked.value)
    store = eval(str(asked.value).splitlines()[-1], {"rl_prep": rl_prep})
    assert triples(store) == [(0.5, 2, 1.5), (1.5, 3, 2.5)]


def test_done_says_how_episodes_end_where_there_is_no_flag(get):
    rows = {"episode": [0, 0, 1, 1, 1], "obs": [0.5, 1.5, 2.5, 3.5, 4.5], "action": [1, 2, 3, 4, 5]}
    assert ends(get(rows, alignment="from")) == [(2, False), (3, False)]
    assert ends(get(rows, alignment="from", done="terminal")) == [(2, True), (3, True)]


def padded(arrays, rows):
    return np.stack(
        [np.concatenate([own, np.zeros_like(own, shape=(rows - len(own), *own.shape[1:]))]) for own in arrays]
    )


@pytest.mark.parametrize("layout", ["with last states", "without", "end to end"])
def test_padding_is_a_question(layout, tmp_path):
    walks = make_walks(lengths=[30, 22, 30, 17, 28])
    arrays = {name: padded([walk.steps()[name] for walk in walks], 30) for name in walks[0].steps()}
    if layout == "with last states":
        arrays["obs"] = padded([walk.states for walk in walks], 31)
    elif layout == "end to end":
        arrays = {name: padded([own], 200)[0] for name, own in end_to_end([walk.steps() for walk in walks]).items()}
    questions = fetch_and_answer(save_arrays(tmp_path / "log.npz", arrays), tmp_path / "store")
    assert "--set padding=zeros" in questions[0]
    lacks = None if layout == "with last states" else "last"
    assert transitions_of(tmp_path / "store") == true_transitions(walks, lacks)


def test_noisy_columns_do_not_hide_the_resets_where_no_state_is_named(get):
    walks = make_walks(3, [30, 22, 30, 17])
    steps = without_flags(walks, run=lambda at, rows: np.full(rows, at))
    columns = dict(zip(("x", "y", "steering", "throttle"), [*steps["obs"].T, *steps["action"].T], strict=True))
    with refused(RlPrepError, match="--column episode=run"):
        get(columns | {"run": steps["run"]}, "log.parquet")


@pytest.mark.parametrize("pixels", [100_000, 600_000, 1_200_000, 1_500_000])
def test_bounds_are_tested_on_as_many_videos_as_the_time_allows(pixels, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.sets.jumps._MOST_PIXELS", pixels)
    source = tmp_path / "source"
    for episode in make_episodes([6] * 12):
        write_video(source / f"run_{episode.id}.mp4", episode.frames)
        save_table(source / f"run_{episode.id}.parquet", [{"action": action} for action in episode.actions])
    assert everything(fetch(source, tmp_path / "store"))["episode"].unique().tolist() == list(range(12))
