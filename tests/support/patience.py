"""Gapless gives up on a pass after two seconds, and answers from its last state. A test machine can stall for longer.

So the tests' servers wait longer. The fixture `impatient` is for tests about giving up, and the torture test has the
real times throughout.
"""

from gapless.api.request import service
from gapless.sequencer import freshness, requests, scheduler

USUAL = requests.PATIENCE
LONG = 20.0  # seconds. A request may wait twice this, which is still less than the tests' clients do.


def lengthen():
    for module in (requests, freshness, scheduler, service):
        assert module.PATIENCE == USUAL
        module.PATIENCE = LONG
