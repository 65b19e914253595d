import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
import typer
from episodes import EXAMPLES, assert_same, everything, run

import rl_prep
from rl_prep.cli.app import app

COMMANDS = [command.name for command in app.registered_commands]


def test_every_help_has_an_example_and_imports_nothing_heavy():
    script = """
import sys
from rl_prep.cli.app import app
for command in ["", *sys.argv[1:]]:
    app([*command.split(), "--help"], standalone_mode=False)
assert not {"torch", "datasets", "pyarrow", "av", "h5py", "huggingface_hub"} & sys.modules.keys()
"""
    output = subprocess.check_output([sys.executable, "-c", script, *COMMANDS], text=True)
    assert re.findall(r"Example:\s+rl-prep (\S+)", output) == ["fetch", *COMMANDS]


def test_the_help_groups_the_commands_and_has_their_whole_summaries():
    shown = " ".join(run("--help").output.split())
    assert all(f"{name} {own.help}" in shown for name, own in typer.main.get_command(app).commands.items())
    assert "Look and check: view " in shown


def test_recipes_import_neither_torch_nor_a_reader():
    script = "import sys, rl_prep.recipes.goals, rl_prep.recipes.critic, rl_prep.recipes.windows; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [name for name in modules if name.startswith(("torch", "rl_prep.sources", "rl_prep.disk", "PIL"))]


def test_the_suggested_commands_lead_from_a_source_to_a_loader(tmp_path):
    output = run("fetch", EXAMPLES / "doom", "-o", tmp_path / "my store", "--episodes", 10).output
    assert "frames=frames, episode=episode_id, step=step_ids, action=actions" in output and "Alignment: into" in output
    for _ in range(2):
        output = run(*shlex.split(re.search(r"Next: rl-prep ([^(\n]*)", output)[1])).output
    assert re.search(r"Decoding: 5 of 5 frames, [\d,]+ frames/s", output) and "\x1b" not in output
    assert len(rl_prep.Loader(re.search(r"Loader\('(.*)'\)", output)[1], 5)) == 1


@pytest.mark.parametrize(
    ("line", "recipe"),
    [
        (
            "windows --context 2 --stride 2 --no-pad --pad-action -1 --actions from --obs image --obs state",
            rl_prep.Windows(2, 2, False, -1, "from", obs=["image", "state"]),
        ),
        (
            "critic --target actions --when decrease --threshold 1 --labels discounted --gamma 0.5 --no-oversample",
            rl_prep.Critic("actions", "decrease", 1, "discounted", gamma=0.5, oversample=False),
        ),
        (
            "transitions --n-step 2 --gamma 0.5 --keep state --keep-with-action terminations",
            rl_prep.Transitions(2, 0.5, keep="state", keep_with_action="terminations"),
        ),
        (
            "goals --mix final=0.5,next=0.5 --goal-key state --goal-obs image --tolerance 1",
            rl_prep.Goals({"final": 0.5, "next": 0.5}, goal_key="state", goal_obs="image", tolerance=1),
        ),
    ],
)
def test_flags_are_the_recipes_fields(line, recipe, store, tmp_path):
    run(*f"build-{line}".split(), store, "-o", tmp_path / "set")
    assert_same(everything(tmp_path / "set"), everything(store, recipe))


def test_the_class_table(crafter, tmp_path):
    output = run(
        "build-critic", crafter, "-o", tmp_path / "set", "--target", "ainventory_wood", "--when", "increase"
    ).output
    events = int(everything(crafter, rl_prep.Critic("ainventory_wood", "increase", oversample=False))["labels"].sum())
    assert re.search(
        rf"positive +{events} +[\d.]+% +{1505 - events:,} +{events} +{(1505 - events) / events:.1f}x", output
    )
    assert "learn them by heart" in output


def test_a_terminal_gets_a_bar(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "rl_prep", "fetch", EXAMPLES / "crafter", "-o", tmp_path / "store"]
    child, shown = (
        subprocess.Popen(
            command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm", "LANG": "C.UTF-8"}
        ),
        b"",
    )
    os.close(terminal)
    while b"Next:" not in shown:
        shown += os.read(screen, 65536)
    assert child.wait(60) == 0
    os.close(screen)
    assert "━" in shown.decode(errors="replace") and b"frames/s" in shown


def test_version_and_completion():
    assert run("--version").output == f"rl-prep {rl_prep.__version__}\n"
    words = {"_RL_PREP_COMPLETE": "complete_bash", "COMP_WORDS": "rl-prep build-t", "COMP_CWORD": "1"}
    assert subprocess.check_output([sys.executable, "-m", "rl_prep"], env=os.environ | words, text=True).split() == [
        "build-transitions"
    ]
