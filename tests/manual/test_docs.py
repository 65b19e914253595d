"""The manual's `bash` and `python` blocks run, in order, page by page. Its `sh` blocks need make, pip or a cluster."""

import json
import re
import shlex
from dataclasses import fields
from urllib.request import urlopen

import pytest
import typer
from browser import viewing
from episodes import ROOT, make_episodes, run
from writers import write_lerobot

import rl_prep
from rl_prep.cli.app import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, hub, buckets):
    hub.publish("lerobot/pusht", write_lerobot(tmp_path / "repo", make_episodes()))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    names = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, names)
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            assert program == "rl-prep"
            if arguments[0] != "view":
                run(*arguments)
                continue
            with viewing(*arguments[1:]) as (url, _), urlopen(f"{url}api/episodes") as table:
                assert json.load(table)["rows"]
    assert list(tmp_path.glob("data/*/manifest.json"))


def test_the_manual_names_every_export_field_and_flag():
    manual = "".join(page.read_text() for page in PAGES)
    flags = [
        parameter.opts + parameter.secondary_opts
        for command in typer.main.get_command(app).commands.values()
        for parameter in command.params
    ]
    assert [names for names in flags if names[0].startswith("-") and not any(name in manual for name in names)] == []
    exported = [*rl_prep.__all__, *(field.name for field in fields(rl_prep.Goals) if not field.metadata)]
    assert [name for name in exported if name not in (ROOT / "docs/python.md").read_text()] == []
    assert all(getattr(rl_prep, name).__name__ == name for name in rl_prep.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]
