"""What the simulator has done to Gapless, and when. Only these excuse a stale answer, a lost run or an expiry."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

from simulator.kernel import kernel


class Kind(Enum):
    SLOW = auto()  # the tables are sound, but their passes take long
    BROKEN = auto()  # they cannot be read or recorded, or a server is starting
    EXPIRY = auto()  # their checkpoints may expire
    ERASURE = auto()
    SCHEMA = auto()  # Gapless may have to write triggers


@dataclass
class Trouble:
    kind: Kind
    tables: set | None  # None for all
    began: float
    ended: float = math.inf
    seconds: float = 0  # that it adds to a pass over each table


class Troubles:
    def __init__(self):
        self._all = []

    @contextmanager
    def during(self, kind, tables=None, seconds=0):
        trouble = Trouble(kind, tables and set(tables), kernel.now, seconds=seconds)
        self._all.append(trouble)
        yield trouble
        trouble.ended = kernel.now

    def note(self, kind, tables=None):
        with self.during(kind, tables):
            pass

    def since(self, time, *kinds, tables=None):
        """Those of some kinds that had not ended by then, and that concern any of the tables."""
        return [
            trouble
            for trouble in self._all
            if trouble.ended >= time
            and trouble.kind in kinds
            and not (tables and trouble.tables and trouble.tables.isdisjoint(tables))
        ]
