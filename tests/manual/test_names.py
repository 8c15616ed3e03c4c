"""Every public name is a promise."""

import runpy
from pathlib import Path

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "list_names.py"))


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned, found = set(TOOL["PINNED"].read_text("utf-8").splitlines()), set(TOOL["signatures"]().splitlines())
    assert sorted(pinned - found) == [], "programs rely on these. Only a new optional parameter may change one"
    assert sorted(found - pinned) == [], "to promise these for good, run python tools/list_names.py --pin"


def test_the_reference_is_current():
    assert TOOL["PAGE"].read_text("utf-8") == TOOL["page"](), "run python tools/list_names.py"


def test_every_public_function_and_class_has_a_docstring():
    entries = [entry for part in TOOL["parts"]().values() for entry in part]
    assert [entry.name for entry in entries if entry.parameters and not entry.doc] == []
