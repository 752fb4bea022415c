"""A run's results, and their tables."""

import re
import sys
from contextlib import contextmanager
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from bench.lab import UnavailableError


class Sample(Struct):
    values: list[float]
    unit: str

    @property
    def median(self):
        return median(self.values)

    def __str__(self):
        value, unit = self.median, self.unit
        if unit == "s" and value < 1:
            value, unit = value * 1000, "ms"
        return f"{number(value)}{'' if unit.startswith(('/', '%', TIMES)) else ' '}{unit}"


TIMES = "\N{MULTIPLICATION SIGN}"
_RELEASE = re.compile(r"\b(release|triggers of) \d")


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Comparison(Struct):
    work: str
    against: str
    ours: Sample
    theirs: Sample
    target: float | None

    @property
    def ratio(self):
        """How many times as fast Gapless is."""
        ratio = self.ours.median / self.theirs.median
        return ratio if self.ours.unit == "/s" else 1 / ratio

    @property
    def met(self):
        return self.target is None or self.ratio >= self.target


class Growth(Struct):
    work: str
    small: Sample
    large: Sample
    target: float

    @property
    def ratio(self):
        return self.large.median / self.small.median

    @property
    def met(self):
        return self.ratio <= self.target


class Report(Struct):
    setting: dict[str, str]
    whole: bool = False  # whether every section has run, on all the flights
    comparisons: list[Comparison] = []
    growths: list[Growth] = []
    figures: list[tuple[str, Sample]] = []
    notes: list[str] = []

    def compare(self, work, against, ours, theirs, target=None, unit="s"):
        self.comparisons.append(row := Comparison(work, against, Sample(ours, unit), Sample(theirs, unit), target))
        progress(f"{work}: {row.ours} against {row.theirs} for {against}, {row.ratio:.2f}{TIMES}")

    def grow(self, work, small, large, target, unit="s"):
        self.growths.append(row := Growth(work, Sample(small, unit), Sample(large, unit), target))
        progress(f"{work}: from {row.small} to {row.large}, {row.ratio:.2f}{TIMES}")

    def figure(self, what, values, unit):
        self.figures.append((what, sample := Sample(values, unit)))
        progress(f"{what}: {sample}")

    def note(self, text):
        self.notes.append(text)
        progress(text)

    @contextmanager
    def unless_unavailable(self, what):
        try:
            yield
        except UnavailableError as error:
            self.note(f"Skipped {what}: {error}.")

    def without_releases(self):
        """The manual describes today's code. How it compares with an earlier release is for those who change it."""
        return replace(self, comparisons=[row for row in self.comparisons if not _RELEASE.search(row.against)])

    def markdown(self, goals=True):
        def table(head, rows):
            """The last column is the goal."""
            width = None if goals else -1
            return _table(head[:width], [row[:width] for row in rows])

        compared = [
            (row.work, row.against, row.ours, row.theirs, _ratio(row), _repeats(row.ours, row.theirs), _goal(row))
            for row in self.comparisons
        ]
        grown = [
            (row.work, row.small, row.large, _ratio(row), _repeats(row.small, row.large), _goal(row))
            for row in self.growths
        ]
        parts = {
            "Side by side": table(("Work", "Against", "Gapless", "The other", "Speed", "Repeats", "Goal"), compared),
            "With ten times the rows": table(("Work", "Once", "Ten times", "Growth", "Repeats", "At most"), grown),
            "Other figures": _table(("What", "Measured"), self.figures),
            "Notes": "\n".join(f"- {note}" for note in self.notes),
            "Machine and versions": _table(("Part", "As measured"), self.setting.items()),
        }
        return "\n".join(f"### {title}\n\n{text}\n" for title, text in parts.items() if text)


def progress(text):
    print(f"  {text}", file=sys.stderr, flush=True)


def _ratio(row):
    return f"**{number(row.ratio)}{TIMES}**"


def _goal(row):
    return "" if row.target is None else f"{row.target:g}{TIMES}{'' if row.met else ', missed'}"


def _repeats(*samples):
    return " and ".join(dict.fromkeys(str(len(sample.values)) for sample in samples))


def _table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if rows else ""
