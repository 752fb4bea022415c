"""A run's results, and their tables."""

import sys
from contextlib import contextmanager
from statistics import median

from msgspec import Struct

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

    def markdown(self):
        compared = [
            (row.work, row.against, row.ours, row.theirs, *_verdict(row), _repeats(row.ours, row.theirs))
            for row in self.comparisons
        ]
        grown = [
            (row.work, row.small, row.large, *_verdict(row), _repeats(row.small, row.large)) for row in self.growths
        ]
        parts = {
            "Side by side": _table(("Work", "Against", "Gapless", "The other", "Speed", "Goal", "Repeats"), compared),
            "With ten times the rows": _table(("Work", "Once", "Ten times", "Growth", "At most", "Repeats"), grown),
            "Other figures": _table(("What", "Measured"), self.figures),
            "Notes": "\n".join(f"- {note}" for note in self.notes),
            "Machine and versions": _table(("Part", "As measured"), self.setting.items()),
        }
        return "\n".join(f"### {title}\n\n{text}\n" for title, text in parts.items() if text)


def progress(text):
    print(f"  {text}", file=sys.stderr, flush=True)


def _verdict(row):
    goal = "" if row.target is None else f"{row.target:g}{TIMES}{'' if row.met else ', missed'}"
    return f"**{number(row.ratio)}{TIMES}**", goal


def _repeats(*samples):
    return " and ".join(dict.fromkeys(str(len(sample.values)) for sample in samples))


def _table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if rows else ""
