import pytest
from typer.testing import CliRunner

import rl_prep
from rl_prep.cli.app import app
from rl_prep.core.errors import OptionError


@pytest.mark.parametrize(
    ("line", "in_python"),
    [
        ("--max-episodes must be a whole number.", "`max_episodes` must be a whole number."),
        ("Add --overwrite to replace it, or --no-pad.", "Add overwrite=True to replace it, or pad=False."),
        ("Use --val 0.1, or --alignment from.", "Use val=0.1, or alignment='from'."),
        ("Give --column step=none (or --resize 64x64).", "Give column={'step': 'none'} (or resize='64x64')."),
        ("Give --column 'action=my keys'.", "Give column={'action': 'my keys'}."),
        ("It needs --crop and --shift --fit pad.", "It needs `crop` and `shift` fit='pad'."),
        ("A row's --where 'x > 1' isn't met.", "A row's where='x > 1' isn't met."),
        ("There is no column '--fps' in a/--fps or --fps.csv.", "There is no column '--fps' in a/--fps or --fps.csv."),
        ("Say --subdir data. Or --max-episodes instead.", "Say subdir='data'. Or `max_episodes` instead."),
        ("    0.5  --action 1-->  1.5", "    0.5  --action 1-->  1.5"),
        ("Run `rl-prep inspect a --json`.", "Run `rl-prep inspect a --json`."),
    ],
)
def test_an_error_names_keywords_and_leaves_names_and_commands(line, in_python):
    assert str(OptionError(line)) == in_python


def test_python_is_told_the_keyword_and_a_command_the_flag(store, tmp_path):
    with pytest.raises(OptionError, match=r"^`batch_size` must be"):
        rl_prep.shard(store, tmp_path / "a", batch_size=0)
    result = CliRunner().invoke(app, ["shard", str(store), "-o", str(tmp_path / "a"), "--batch-size", "0"])
    assert "--batch-size must be" in result.output
