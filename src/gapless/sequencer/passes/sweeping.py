"""A routine rescan, made a slice at a time by ordinary passes, so that it needs no long snapshot and delays nothing.

It is for what capture has missed. Each pass publishes its queue too, so a key that has been compared stays right.

There are two walks, since the store and the source order keys differently. The first looks the store's keys up in the
source, and deletes those that are gone. The second reads the source's rows. Deletions come first because a client may
take a new key, 1.00, for an old one, 1.0.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from gapless.clock import Clock, micros
from gapless.sequencer.passes.reading import Reader
from gapless.source.interface import BATCH_ROWS, OddKeyError
from gapless.store.interface import Writer
from gapless.store.model import Sweep

FIRST_STEP = 100  # keys. Each step may be twice the last, as far as time allows.
_MOST_STEPS = 16  # in one slice, even if the clock stands still


def compare_slice(sweep: Sweep, writer: Writer, reader: Reader, steps: Iterator[int]) -> Sweep | None:
    """Returns how far it has come, or None at the end. Each step is a number of keys."""
    try:
        for count in reader.unless_stopped(steps):
            if sweep.in_store is not None:
                held = writer.keys_after(sweep.in_store, count)
                if live := [key for key, deleted in held if not deleted]:
                    reader.delete_missing(live)
                sweep = replace(sweep, in_store=held[-1][0] if len(held) == count else None)
            else:
                keys, position = reader.snapshot.keys_after(sweep.in_source, count)
                reader.look_up(keys)
                if len(keys) < count:
                    reader.bad_rows.drop_unmet(but_for_sweep=sweep.began)
                    return None
                sweep = replace(sweep, in_source=position)
    except OddKeyError:
        return replace(sweep, is_stuck=True)
    return sweep


def steps_within(seconds: float, now: Clock) -> Iterator[int]:
    """As many keys each time as should fit in the time that is left. There is always one step."""
    count, deadline = FIRST_STEP, now() + micros(seconds)
    for _ in range(_MOST_STEPS):
        began = now()
        yield count
        ended = now()
        count = min(2 * count, BATCH_ROWS, count * (deadline - ended) // max(1, ended - began))
        if count < FIRST_STEP:
            return
