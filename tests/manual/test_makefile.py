"""The real make, in a folder where each program of `.venv` only writes down its arguments."""

import os
import re
import shlex
import subprocess

import pytest
import typer
from episodes import ROOT

from rl_prep.cli.app import app

MAKEFILE = (ROOT / "Makefile").read_text()
AWKWARD = [
    "a `touch ran`",
    'task == "pay $5" or $HOME $$',
    "$(shell touch ran) $(touch ran) ${",
    "run(1) [a-z]* {b,c} )(",
    "it's; touch ran # 100%20, a\\b \\",
    "two  spaces\nand a line ",
]
BUILD = "VAL VAL_EPISODES SEED SCALING EPISODES EXCLUDE WHERE ROWS"
# For each target: its command, the variables of its input and its output, and those that are flags of their own name.
TARGETS = {
    "fetch": ("fetch", "DATASET", "STORE", "REVISION CONFIG SPLIT SUBDIR EPISODES MAX_EPISODES CAMERA ALIGNMENT"),
    "critic": ("build-critic", "STORE", "CRITIC", f"TARGET WHEN THRESHOLD LABELS SIZE CONTEXT STRIDE SUCCESS {BUILD}"),
    "pairs": ("build-pairs", "STORE", "PAIRS", f"LENGTH SIZE MARGIN {BUILD}"),
    "edit": ("edit", "STORE", "EDITED", "SPANS CUT FPS DELTA TASKS"),
    "merge": ("merge", "STORES", "MERGED", "PAD_TO"),
    "chunks": ("build-chunks", "STORE", "CHUNKS", f"HORIZON HISTORY START RELATIVE ANGLES KEYS {BUILD}"),
    "derive": (
        "derive",
        "STORE",
        "DERIVED",
        "NAME MODEL FUNCTION TABLE OBS CONTEXT RESIZE DTYPE DEVICE ROLE ALIGNMENT",
    ),
    "export": ("export", "FROM", "EXPORTED", "FORMAT FPS CODEC RESIZE"),
    "shard": ("shard", "FROM", "SHARDS", "RESIZE BATCH_SIZE NORMALIZE DTYPE SEED"),
}


def flag(variable):
    return "--" + variable.lower().replace("_", "-")


@pytest.fixture
def make(tmp_path):
    """Runs a target, and gives the arguments of its last command."""
    (tmp_path / "Makefile").write_text(MAKEFILE)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for program in ("rl-prep", "pytest", "python"):
        (tmp_path / ".venv/bin" / program).write_text("#!/bin/sh\nprintf '%s\\0' \"$@\" > arguments\n")
        (tmp_path / ".venv/bin" / program).chmod(0o755)
    installed = [f"--old-file=.venv{name}/.installed" for name in ("", "-floors", "-peers", "-robot")]

    def run(target, environment=(), **values):
        command = ["make", *installed, target, *(f"{name}={value}" for name, value in values.items())]
        environment = {"PATH": os.environ["PATH"], **dict(environment)}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
        assert not (tmp_path / "ran").exists()
        return (tmp_path / "arguments").read_text().split("\0")[:-1]

    return run


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "merge"])  # whose input is a list
def test_every_value_arrives_unchanged(target, make):
    command, source, out, flags = TARGETS[target]
    for text in AWKWARD:
        values = {name: f"{name}={text}" for name in (source, out, *flags.split())}
        expected = [command, values[source], "-o", values[out]]
        expected += [word for name in flags.split() for word in (flag(name), values[name])]
        assert make(target, **values) == make(target, environment=values) == expected
    assert make(target, **{source: "a", out: "b"}, OVERWRITE=1) == [command, "a", "-o", "b", "--overwrite"]


def test_the_flags_above_are_all_that_the_makefile_has_and_the_commands_take_them():
    assert set(re.findall(r"call flag,[\w-]+,(\w+)", MAKEFILE)) == {
        name for *_, flags in TARGETS.values() for name in flags.split()
    }
    commands = typer.main.get_command(app).commands
    for command, *_, flags in TARGETS.values():
        assert set(map(flag, flags.split())) <= {name for option in commands[command].params for name in option.opts}


def test_the_items_of_a_list_arrive_unchanged(make):
    items = [text.rstrip("\\ ") for text in AWKWARD if "\n" not in text]
    listed = " ".join(item.replace(" ", "\\ ") for item in items)
    renames, scales = ([word for item in items for word in (name, item)] for name in ("--rename", "--scale"))
    assert make("merge", STORES=listed, MERGED=items[0], RENAME=listed) == ["merge", *items, "-o", items[0], *renames]
    assert make("chunks", SCALE=listed)[4:] == scales
    assert make("edit", RENAME=listed)[4:] == renames


def test_editing_padding_and_pushing(make):
    flags = ["--trim-idle", "--select", "a=b[1:2],c", "--drop", "d", "--region", "e=0:1,2:3"]
    assert make("edit", TRIM_IDLE=1, SELECT="a=b[1:2],c", DROP="d", REGION="e=0:1,2:3")[4:] == flags
    assert make("merge", STORES="a b", PAD=1, PAD_TO=32, MIX_RATES=1)[5:] == ["--pad", "--pad-to", "32", "--mix-rates"]
    assert make("push", FROM=AWKWARD[0], TO=AWKWARD[1]) == ["push", *AWKWARD[:2]]


@pytest.mark.parametrize(
    "target", [*TARGETS, "merge", "inspect", "view", "test", "test-floors", "bench", "bench-scale"]
)
def test_quotes_group_the_words_of_args_and_nothing_is_expanded(target, make):
    words = [text for text in AWKWARD if "\n" not in text]
    given = make(target, DATASET="a", STORES="a b", ARGS=f'{shlex.join(words)} $5 "`touch ran` b" c*')
    assert given[-len(words) - 3 :] == [*words, "$5", "`touch ran` b", "c*"]


def test_an_open_quote_in_args_stops_the_command(make, tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        make("inspect", ARGS="--where it's")
    assert b"not closed" in failure.value.stderr and not (tmp_path / "arguments").exists()


def test_the_critic_set_is_taken_once_it_exists(make, tmp_path):
    for critic in AWKWARD[:-1]:
        assert make("inspect", CRITIC=critic, STORE=AWKWARD[-1]) == ["inspect", AWKWARD[-1]]
        (tmp_path / critic).mkdir()
        (tmp_path / critic / "manifest.json").touch()
        assert make("inspect", CRITIC=critic) == make("inspect", FROM=critic) == ["inspect", critic]


def test_the_files_that_it_names_exist():
    named = re.findall(r"(?<!/)\b(?:tests|examples|benchmarks)/[\w/]+\.\w+", MAKEFILE)
    assert len(named) > 10 and [name for name in named if not (ROOT / name).exists()] == []
