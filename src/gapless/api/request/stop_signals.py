"""Overhears the signals that stop a host's server.

Such a server waits for its open requests before it tells the application anything, so one long poll would hold it up
for a minute. ASGI has no earlier notice. So we stand in front of the host's own handlers, and pass each signal on.
"""

import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

_BELIEVED = 10  # seconds. A host that is still running by then has chosen not to stop.
_stopping_until = 0.0


@dataclass(frozen=True)
class _Overhearing:
    handler: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _stopping_until
        _stopping_until = time.monotonic() + _BELIEVED
        self.handler(number, frame)


def overhear() -> None:
    """It may be called at any time. A signal that has no handler ends the process by itself, or is ignored."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if callable(handler) and not isinstance(handler, _Overhearing):
                signal.signal(number, _Overhearing(handler))


def is_stopping() -> bool:
    return time.monotonic() < _stopping_until
