import re
from pathlib import Path

from torture.checkers import Judge

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs/guarantees.md").read_text()


def test_each_test_that_the_page_names_exists():
    named = re.findall(r"^- `(\w+/\w+\.py)(?:::(\w+))?`$", PAGE, re.MULTILINE)
    missing = [(file, test) for file, test in named if f"def {test or 'test_'}" not in (TESTS / file).read_text()]
    assert named
    assert missing == []


def test_each_guarantee_names_checkers_that_exist():
    lists = re.findall(r"^Checkers?: (.*?)\.", PAGE, re.MULTILINE)
    assert len(lists) == 8
    assert {name for names in lists for name in re.findall(r"`(\w+)`", names)} <= vars(Judge).keys()
