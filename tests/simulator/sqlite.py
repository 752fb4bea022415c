"""Real SQLite, whose waits for locks take virtual time, and whose connections end with their process."""

from collections import defaultdict

import apsw

from simulator.kernel import Signal, kernel
from simulator.standins import entropy

_LOOK_AGAIN = 0.05  # seconds, for a lock that goes with no commit or rollback, such as a reader's
_unlocked = defaultdict(Signal)  # by file


class Connection(apsw.Connection):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._process = kernel.task.process
        self._process.connections.append(self)
        self._unlocked = _unlocked[self.filename]
        self.set_commit_hook(lambda: bool(self._unlocked.send()))  # true would refuse the commit
        self.set_rollback_hook(self._unlocked.send)
        self.create_scalar_function("random", lambda: entropy.getrandbits(63), 0)

    def set_busy_timeout(self, milliseconds):
        deadline = 0

        def try_again(tries):
            nonlocal deadline
            if not tries:
                deadline = kernel.now + milliseconds / 1000
            kernel.pause(0.001)
            return kernel.now < deadline

        self.set_busy_handler(try_again if milliseconds > 0 else None)

    def set_busy_handler(self, handler):
        def wait(tries):
            """After the first try, skip those that would find the lock still held."""
            task = kernel.task
            task.is_in_sqlite = True
            try:
                if tries:
                    self._unlocked.wait(_LOOK_AGAIN)
                return not task.process.is_dead and handler(tries) and not task.process.is_dead
            finally:
                task.is_in_sqlite = False

        super().set_busy_handler(handler and wait)

    def close(self, force=False):
        if self in self._process.connections:
            self._process.connections.remove(self)
        super().close(force)

    def abandon(self):
        """Leave the files as a killed process does."""
        self.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        self.close(force=True)
        self._unlocked.send()


def install():
    apsw.Connection = Connection
