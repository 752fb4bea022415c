"""`make bench-publish`: put the last run's tables in docs/performance.md, and draw its chart."""

import sys

import msgspec

from bench import chart
from bench.lab import LAST_RUN, ROOT
from bench.report import Report

_START, _END = "<!-- results: written by `make bench-publish` -->\n", "<!-- end of results -->\n"


def main():
    report = msgspec.json.decode(LAST_RUN.read_bytes(), type=Report) if LAST_RUN.exists() else None
    if not (report and report.whole):
        sys.exit("Only a whole run is published. Run `make bench` with no arguments first.")
    report = report.without_releases()
    page = ROOT / "docs/performance.md"
    before, _, rest = page.read_text("utf-8").partition(_START)
    page.write_text(f"{before}{_START}\n{report.markdown(goals=False)}\n{_END}{rest.partition(_END)[2]}", "utf-8")
    page.with_suffix(".svg").write_text(chart.draw(report.comparisons), "utf-8")


main()
