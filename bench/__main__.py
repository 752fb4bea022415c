"""`make bench`, or `make bench ARGS="feed polls --rows 20000"` for some sections on a sample."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from bench import setting
from bench.lab import LAST_RUN, Lab
from bench.report import Report, progress
from bench.sections import capture, feed, load, mirror, polls, scale, triggers

SECTIONS = {
    module.__name__.rpartition(".")[2]: module for module in (feed, mirror, polls, load, triggers, capture, scale)
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=...",
        epilog="\n".join(f"{name:10}{module.__doc__}" for name, module in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    parser.add_argument("--rows", type=int, metavar="N", help="use only the first N flights, at least 10,000")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if arguments.rows is not None and arguments.rows < 10_000:
        parser.error("--rows must be at least 10,000")
    return arguments


def main():
    arguments = parse_arguments()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command would compile its libraries at each start
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    with tempfile.TemporaryDirectory(prefix="gapless-bench-") as folder:
        lab = Lab(Path(folder), arguments.rows)
        report = Report(setting.describe(lab))
        for name, module in SECTIONS.items():
            if name in (arguments.sections or SECTIONS):
                print(f"{name}:", file=sys.stderr)
                began = time.monotonic()
                with report.unless_unavailable(f"the section `{name}`"):
                    module.run(lab, report)
                progress(f"({time.monotonic() - began:.0f} s)")
    report.whole = not (arguments.sections or arguments.rows)
    LAST_RUN.write_bytes(msgspec.json.encode(report))
    print(report.markdown())


main()
