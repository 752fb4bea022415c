"""`make bench`, or `make bench ARGS="feed polls --rows 20000"` for some sections on a sample."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import msgspec

from bench import setting
from bench.lab import LAST_RUN, Lab
from bench.report import Report, progress
from bench.sections import (
    behind,
    breadth,
    capture,
    feed,
    fields,
    huge,
    load,
    members,
    mirror,
    mysql,
    no_triggers,
    polls,
    release,
    rules,
    scale,
    size,
    triggers,
    vendors,
)

USUAL = (
    feed,
    mirror,
    vendors,
    polls,
    load,
    triggers,
    no_triggers,
    capture,
    release,
    behind,
    breadth,
    size,
    fields,
    members,
    rules,
    mysql,
    scale,
)
SECTIONS = {module.__name__.rpartition(".")[2]: module for module in (*USUAL, huge)}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=...",
        epilog="\n".join(f"{name:10}{module.__doc__}" for name, module in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all but huge")
    parser.add_argument("--rows", type=int, metavar="N", help="use only the first N flights, at least 10,000")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if arguments.rows is not None and arguments.rows < 10_000:
        parser.error("--rows must be at least 10,000")
    return arguments


def run_section(name, lab, report):
    """Returns whether it went well. A failure does not cost the other sections their results."""
    print(f"{name}:", file=sys.stderr)
    began = time.monotonic()
    try:
        with report.unless_unavailable(f"the section `{name}`"):
            SECTIONS[name].run(lab, report)
    except Exception as error:
        traceback.print_exc()
        report.note(f"The section `{name}` failed: {error}")
        return False
    progress(f"({time.monotonic() - began:.0f} s)")
    return True


def main():
    arguments = parse_arguments()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command would compile its libraries at each start
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    with tempfile.TemporaryDirectory(prefix="gapless-bench-") as folder:
        lab = Lab(Path(folder), arguments.rows)
        report = Report(setting.describe(lab))
        names = arguments.sections or [name for name, module in SECTIONS.items() if module in USUAL]
        wants_all, sound = not (arguments.sections or arguments.rows), []
        for name in names:
            sound.append(run_section(name, lab, report))
            report.whole = wants_all and len(sound) == len(names) and all(sound)
            LAST_RUN.write_bytes(msgspec.json.encode(report))  # so that an interrupted run keeps its results
    print(report.markdown())
    sys.exit(not all(sound))


main()
