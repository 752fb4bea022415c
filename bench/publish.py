"""`make bench-publish`: write each section's latest results into docs/performance.md, and draw its chart.

The page marks the place of each table, and names the sections whose rows go in it. All else there is left as it is.
"""

import argparse
import re
import sys

from bench import chart
from bench.lab import RELEASE, ROOT
from bench.report import RESULTS, SAMPLES, load, markdown, table
from bench.sections import SECTIONS

_PAGE = ROOT / "docs/performance.md"
_PLACE = re.compile(r"(<!-- bench: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SETTING = "setting"  # the place of the machine and the versions
_CHARTED = ("zero", "feed", "mirror", "polls", "load", "couchdb")  # the sections that have peers


def fill(page, reports):
    def tables(place):
        if place[2] == _SETTING:
            return f"{place[1]}\n{_setting(reports)}\n\n{place[3]}"
        return f"{place[1]}\n{markdown([reports[name] for name in place[2].split()], for_manual=True)}\n\n{place[3]}"

    placed = {name for place in _PLACE.finditer(page) for name in place[2].split()}
    if odd := placed ^ {*reports, _SETTING}:
        sys.exit(f"{_PAGE.name} must have a place for each section and no other. See to: {', '.join(sorted(odd))}.")
    return _PLACE.sub(tables, page)


def _setting(reports):
    """Where sections that ran apart differ, it says which had what."""
    parts = {}
    for name, report in reports.items():
        for part, value in report.setting.items():
            parts.setdefault(part, {}).setdefault(value, []).append(f"`{name}`")

    def describe(values):
        commonest, *others = sorted(values, key=lambda value: -len(values[value]))
        return "; ".join([commonest, *(f"for {', '.join(values[value])}, {value}" for value in others)])

    return table(("Part", "As measured"), [(part, describe(values)) for part, values in parts.items()])


def main():
    parser = argparse.ArgumentParser(prog="make bench-publish ARGS=...")
    parser.add_argument("--draft", action="store_true", help=f"take the runs on samples, and write to {SAMPLES}")
    is_draft = parser.parse_args().draft
    kept = load(SAMPLES if is_draft else RESULTS)
    if missing := [name for name in SECTIONS if not (name in kept and kept[name].is_whole)]:
        sys.exit(
            "Some sections have failed, were skipped, or have not run at full size. "
            f'First: make bench ARGS="{" ".join(missing)}"'
        )
    reports = {name: kept[name] for name in SECTIONS}
    page = SAMPLES / _PAGE.name if is_draft else _PAGE
    page.write_text(fill(_PAGE.read_text("utf-8"), reports), "utf-8")
    charted = [row for name in SECTIONS if name in _CHARTED for row in reports[name].comparisons]
    page.with_suffix(".svg").write_text(chart.draw([row for row in charted if row.against != RELEASE]), "utf-8")
    print(f"Wrote {page} and its chart, from:\n\n{_setting(reports)}")


main()
