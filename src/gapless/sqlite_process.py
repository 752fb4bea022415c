"""Keeps our SQLite out of a process that uses the same file through another.

POSIX file locks belong to a process, so two copies of SQLite in one cannot see each other's: each would delete the
other's write-ahead log. We bring our own copy, and the program that imports us probably uses the `sqlite3` module.
So there, we touch the user's files from a child process.

`multiprocessing.managers` would not do. After a Ctrl-C during one call, its proxies give that answer to the next.
"""

import inspect
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

from gapless.db.pool import Pool
from gapless.errors import TryAgainError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")

_MAIN = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from gapless.sqlite_process import _serve
_serve()
"""


class _Handle(NamedTuple):
    """An iterator, or something with a `close`, which stays in the child; and a copy of its plain attributes."""

    name: str
    attributes: dict[str, Any]


class Child:
    """A process that makes calls for this one, from any number of threads. It ends when this one does."""

    def __init__(self) -> None:
        from multiprocessing.connection import Client

        self._process = subprocess.Popen([sys.executable, "-c", _MAIN], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        key = os.urandom(32)
        try:
            self._process.stdin.write(pickle.dumps(sys.path) + key)
            self._process.stdin.flush()
            address = pickle.load(self._process.stdout)
        except (OSError, EOFError):
            self.close()
            raise TryAgainError("Gapless could not start the process through which it opens SQLite files.") from None
        self._channels: Pool[Connection] = Pool(partial(Client, address, authkey=key), lambda c: not c.closed, size=64)
        self._unwanted: list[str] = []

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, target: Callable[..., Any] | tuple[str, str], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, or a method of what a handle names."""
        unwanted, self._unwanted = self._unwanted, []
        try:
            with self._channels.connection() as channel:
                try:
                    channel.send((target, args, kwargs, unwanted))
                    result = channel.recv()
                except BaseException:  # its answer must not reach the next caller
                    channel.close()
                    raise
        except (OSError, EOFError):
            raise TryAgainError("The process through which Gapless opens SQLite files has ended.") from None
        if isinstance(result, BaseException):
            raise result
        if isinstance(result, _Handle):
            weakref.finalize(remote := _Remote(self, result), lambda: self._unwanted.append(result.name))
            return remote
        return result

    def close(self) -> None:
        with suppress(OSError), self._process:  # closes its input, which ends it, and waits
            pass


class _Remote:
    def __init__(self, child: Child, handle: _Handle) -> None:
        vars(self).update(handle.attributes, _child=child, _name=handle.name)

    def __getattr__(self, method: str) -> Any:
        return lambda *args, **kwargs: self._child.call((self._name, method), *args, **kwargs)

    def __iter__(self) -> "_Remote":
        return self

    def __next__(self) -> Any:
        return self._child.call((self._name, "__next__"))


def _serve() -> None:
    import signal
    from multiprocessing.connection import Listener

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    listener = Listener(authkey=sys.stdin.buffer.read(32), backlog=64)
    sys.stdout.buffer.write(pickle.dumps(listener.address))
    sys.stdout.flush()
    kept: dict[str, Any] = {}

    def accept() -> None:
        while True:
            threading.Thread(target=_answer, args=(listener.accept(), kept), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    sys.stdin.buffer.read()


def _answer(channel: "Connection", kept: dict[str, Any]) -> None:
    with suppress(OSError, EOFError), channel:
        while True:
            target, args, kwargs, unwanted = channel.recv()
            for name in unwanted:
                del kept[name]
            try:
                result = (target if callable(target) else getattr(kept[target[0]], target[1]))(*args, **kwargs)
            except Exception as error:
                result = error
            if isinstance(result, Iterator) or hasattr(result, "close"):
                kept[name := os.urandom(16).hex()] = result
                members = [] if isinstance(result, Iterator) else inspect.getmembers(result)
                result = _Handle(name, {key: value for key, value in members if key[0] != "_" and not callable(value)})
            channel.send(result)


def holds_open(path: str | os.PathLike[str]) -> bool:
    with suppress(OSError, ValueError):
        wanted = os.stat(path)
        for descriptor in os.listdir("/dev/fd"):
            with suppress(OSError):
                if os.path.samestat(wanted, os.fstat(int(descriptor))):
                    return True
    return False


def if_open(locate: Callable[[Mapping[str, Any]], Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Run a function in a child if this process has open the file that `locate` finds from its arguments."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            arguments = inspect.signature(function).bind(*args, **kwargs)
            arguments.apply_defaults()
            location = os.fspath(locate(arguments.arguments))
            if location.endswith(".duckdb") or not holds_open(location):  # DuckDB shares one instance in a process
                return function(*args, **kwargs)
            with closing(Child()) as child:
                result: T = child.call(call, *args, **kwargs)
                return result

        return call

    return decorate
