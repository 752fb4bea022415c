"""`make bench`, or `make bench ARGS="feed polls --rows 20000"` for some sections on a sample."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from bench import setting
from bench.lab import ALL_FLIGHTS, RELEASE, Lab
from bench.report import RESULTS, SAMPLES, Report, markdown, progress, table
from bench.sections import SECTIONS

_MODULES = {name: import_module(f"bench.sections.{name}") for name in SECTIONS}
_FEWEST_ROWS = 5000


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=...",
        epilog="\n".join(f"{name:13}{module.__doc__.splitlines()[0]}" for name, module in _MODULES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    sample = "a sample: only the first N flights, and all else smaller in proportion"
    parser.add_argument("--rows", type=int, default=ALL_FLIGHTS, metavar="N", help=sample)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if not _FEWEST_ROWS <= arguments.rows <= ALL_FLIGHTS:
        parser.error(f"--rows must be from {_FEWEST_ROWS:,} to {ALL_FLIGHTS:,}")
    return arguments


def run_section(name, lab):
    """Its report replaces the section's last. A failure does not cost the other sections their results."""
    print(f"{name}:", file=sys.stderr)
    report, began = Report(name, setting.describe(lab)), time.monotonic()
    try:
        with report.unless_unavailable(f"the section `{name}`"):
            _MODULES[name].run(lab, report)
        report.finished = True
    except Exception as error:
        traceback.print_exc()
        report.note(f"The section `{name}` failed: {error}")
    report.save(RESULTS if lab.rows == ALL_FLIGHTS else SAMPLES)
    progress(f"({time.monotonic() - began:.0f} s)")
    return report


def main():
    arguments = parse_arguments()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command would compile its libraries at each start
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    with tempfile.TemporaryDirectory(prefix="gapless-bench-") as folder:
        lab = Lab(Path(folder), arguments.rows)
        if RELEASE not in lab.versions:
            progress(f"Nothing is compared with {RELEASE}: to install it takes the repository's whole history.")
        reports = [run_section(name, lab) for name in arguments.sections or SECTIONS]
    for report in reports:
        print(f"## {report.section}\n\n{markdown([report])}\n")
    print(table(("Part", "As measured"), reports[-1].setting.items()))
    if failed := [report.section for report in reports if not report.finished]:
        sys.exit(f'To run again what failed: make bench ARGS="{" ".join(failed)}"')


main()
