import runpy
from pathlib import Path


def test_the_page_of_operators_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "list_operators.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run python tools/list_operators.py"
