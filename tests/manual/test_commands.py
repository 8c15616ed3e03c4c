"""The `plait` commands in the README and the manual run, on small files that stand in for those that they name."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import stand_ins
import typer

from plait.cli import main
from plait.cli.app import app
from plait.cli.compare import DEPARTS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- needs (?:a GPU|the network) -->\s+)?^```(sh|console)\n(.*?)^```", re.M | re.S)
# In a console block, what follows a command up to the next prompt is its output.
COMMAND = {"sh": re.compile(r"^plait (.*)()", re.M), "console": re.compile(r"^\$ plait (.*)\n((?:(?!\$ ).*\n)*)", re.M)}


def commands(page):
    """The arguments of each, the output that the page shows, and whether it can run here."""
    for mark, kind, block in BLOCK.findall(page.read_text("utf-8")):
        for line, shown in COMMAND[kind].findall(block.replace("\\\n", "")):
            yield shlex.split(line, comments=True), shown, not mark and "hf://" not in line


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("plait.cli.bench.LEAST_SECONDS", 0)
    monkeypatch.setattr("plait.backends.cpu.profile._SHAPE_READ", (64, 64))
    monkeypatch.setattr("plait.backends.cpu.profile._CALLS", 1)
    stand_ins.for_commands()


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_the_commands_run(page, capsys):
    can_link = sys.platform == "linux" and shutil.which("cc")
    for arguments, shown, runs in commands(page):
        if not runs or (arguments[0] == "export" and not can_link):
            typer.main.get_command(app).commands[arguments[0]].make_context("plait", arguments[1:])
            continue
        status, (out, err) = main(arguments), capsys.readouterr()
        assert status == (DEPARTS if "first to depart" in shown else 0), f"{shlex.join(arguments)}: {err}"
        if arguments[0] == "run" and shown:
            assert out == shown
