"""Gapless gives up on a pass after two seconds, and answers from its last state. A test machine can stall for longer.

So the tests' servers wait longer. The fixture `impatient` is for tests about giving up, and the torture test has the
real times throughout.
"""

from gapless.sequencer.scheduling import freshness

USUAL = freshness.PATIENCE
LONG = 20.0  # seconds. A request may wait twice this, which is still less than the tests' clients do.


def lengthen():
    freshness.PATIENCE = LONG
