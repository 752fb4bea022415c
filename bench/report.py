"""A section's results, where they are kept, and their tables."""

import sys
from contextlib import contextmanager
from statistics import median

import msgspec
from msgspec import Struct

from bench.lab import OURS, RELEASE, TOOLS, UnavailableError

RESULTS = TOOLS / "results"  # each section's latest report
SAMPLES = RESULTS / "samples"  # the same for runs on a sample, so that they replace no real result
TIMES = "\N{MULTIPLICATION SIGN}"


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
        return f"{number(value)}{'' if unit.startswith(('/', '%', TIMES)) else ' '}{unit}".strip()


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
        """How many times as fast, or as frugal, Gapless is."""
        ratio = self.ours.median / self.theirs.median
        return ratio if self.ours.unit.endswith("/s") else 1 / ratio

    @property
    def met(self):
        return self.target is None or self.ratio >= self.target


class Growth(Struct):
    work: str
    small: Sample
    large: Sample
    target: float | None

    @property
    def ratio(self):
        return self.large.median / self.small.median

    @property
    def met(self):
        return self.target is None or self.ratio <= self.target


class Figure(Struct):
    what: str
    column: str
    sample: Sample


class Report(Struct):
    section: str
    setting: dict[str, str]
    finished: bool = False
    comparisons: list[Comparison] = []
    growths: list[Growth] = []
    figures: list[Figure] = []
    notes: list[str] = []

    def compare(self, work, against, ours, theirs, target=None, unit="s"):
        self.comparisons.append(row := Comparison(work, against, Sample(ours, unit), Sample(theirs, unit), target))
        progress(f"{work}: {row.ours} against {row.theirs} for {against}, {row.ratio:.2f}{TIMES}")

    def compare_versions(self, work, samples, target=0.9, unit="s"):
        """If `samples`, which are by name, have the last release's. The default goal is to be no slower."""
        if RELEASE in samples:
            self.compare(work, RELEASE, samples[OURS], samples[RELEASE], target, unit)

    def grow(self, work, small, large, target, unit="s"):
        self.growths.append(row := Growth(work, Sample(small, unit), Sample(large, unit), target))
        progress(f"{work}: from {row.small} to {row.large}, {row.ratio:.2f}{TIMES}")

    def figure(self, what, values, unit, column="Measured"):
        """Figures with the same `what` share a row of their table."""
        self.figures.append(row := Figure(what, column, Sample(values, unit)))
        progress(f"{what} ({column}): {row.sample}")

    def note(self, text):
        self.notes.append(text)
        progress(text)

    @contextmanager
    def unless_unavailable(self, what):
        try:
            yield
        except UnavailableError as error:
            self.note(f"Skipped {what}: {error}.")

    @property
    def is_whole(self):
        """Whether its section neither failed nor was skipped."""
        return self.finished and bool(self.comparisons or self.growths or self.figures)

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.section}.json").write_bytes(msgspec.json.encode(self))


def load(folder):
    """The reports in a folder, by their sections' names."""
    return {path.stem: msgspec.json.decode(path.read_bytes(), type=Report) for path in folder.glob("*.json")}


def progress(text):
    print(f"  {text}", file=sys.stderr, flush=True)


def markdown(reports, *, for_manual=False):
    """The reports' rows in one table of each kind. The manual leaves out goals, turns and the last release."""
    compared = [
        (row.work, row.ours, f"{row.against}: {row.theirs}", _ratio(row), _turns(row.ours, row.theirs), _goal(row))
        for report in reports
        for row in report.comparisons
        if not (for_manual and row.against == RELEASE)
    ]
    grown = [
        (row.work, row.small, row.large, _ratio(row), _turns(row.small, row.large), _goal(row))
        for report in reports
        for row in report.growths
    ]
    width = 4 if for_manual else None
    parts = [
        table(("Work", "Gapless", "Against", "Ratio", "Turns", "Goal")[:width], [row[:width] for row in compared]),
        table(("Work", "From", "To", "Growth", "Turns", "At most")[:width], [row[:width] for row in grown]),
        _grid([row for report in reports for row in report.figures]),
        *(note for report in reports for note in report.notes),
    ]
    return "\n\n".join(filter(None, parts))


def table(head, rows):
    if not rows:
        return ""
    first, *rest = (f"| {' | '.join(map(str, line))} |" for line in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def _grid(figures):
    columns, rows = dict.fromkeys(figure.column for figure in figures), {}
    for figure in figures:
        rows.setdefault(figure.what, {})[figure.column] = figure.sample
    return table(("", *columns), [(what, *(row.get(name, "") for name in columns)) for what, row in rows.items()])


def _ratio(row):
    return f"**{number(row.ratio)}{TIMES}**"


def _goal(row):
    return "" if row.target is None else f"{row.target:.3g}{TIMES}{'' if row.met else ', missed'}"


def _turns(*samples):
    return " and ".join(dict.fromkeys(str(len(sample.values)) for sample in samples))
