"""Lets the processes of one machine share a stream, so that a server needs one slot however many workers it has.

The first to come listens on a Unix socket, holds the stream, and passes its news on. When it ends, another takes its
place. Nothing depends on there being only one: a race, or a folder that cannot be used, only costs another slot.
"""

import hashlib
import os
import socket
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from gapless.errors import TryAgainError
from gapless.source.postgres.log.decoding import Written
from gapless.source.postgres.log.stream import Feed, News

_FORMAT = 1  # of the news. Releases that differ in it do not share.
_HEARTBEAT, SILENCE = 1.0, 10.0  # seconds
_SEND_WAIT = 0.5  # seconds, after which a listener is taken for frozen
_LENGTH = 4  # bytes before each message

_decode = msgspec.msgpack.Decoder(News).decode


class HolderGoneError(Exception):
    """The process that held the stream has ended, or lost it. If it had a reason, it has logged that."""


class FrozenHolderError(TryAgainError):
    def __init__(self) -> None:
        super().__init__("The process that reads the source's log has stopped passing it on.")


def shared(url: str, open_stream: Callable[[], Feed], *, take_over: bool = False) -> Feed:
    """The stream of this source, from whichever process holds it. With `take_over`, that is this one."""
    try:
        path = address(url)
        if not take_over:
            with suppress(ConnectionRefusedError, FileNotFoundError):
                return _Listener(path)
        # A holder that was killed has left its socket behind.
        path.unlink(missing_ok=True)
        door = _listening(path)
    except FileExistsError:  # another was quicker
        return shared(url, open_stream)
    except OSError:
        return open_stream()
    return _Holder(path, door, open_stream)


def address(url: str) -> Path:
    """It is in a folder that only this user can enter, since the news holds keys."""
    folder = Path(tempfile.gettempdir()) / f"gapless-{os.geteuid()}"
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(folder)
    return folder / hashlib.sha256(f"{_FORMAT} {url}".encode()).hexdigest()[:24]


def _listening(path: Path) -> socket.socket:
    with ExitStack() as stack:
        door = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            door.bind(str(path))
        except OSError:
            if path.exists():
                raise FileExistsError from None
            raise
        door.listen()
        door.setblocking(False)
        stack.pop_all()
    return door


class _Holder:
    def __init__(self, path: Path, door: socket.socket, open_stream: Callable[[], Feed]) -> None:
        self._door = door
        self._listeners: list[socket.socket] = []
        self._position, self._sent_at = 0, 0.0
        with ExitStack() as stack:
            stack.enter_context(door)
            stack.callback(_remove, path, path.stat().st_ino)
            self._stream = open_stream()
            stack.callback(self._stream.close)
            self._release = stack.pop_all()

    def read(self, timeout: float) -> News:
        news, known = self._stream.read(timeout), len(self._listeners)
        with suppress(BlockingIOError):
            while True:
                self._listeners.append(self._door.accept()[0])
                self._listeners[-1].settimeout(_SEND_WAIT)
        is_new = news.written or news.position != self._position or len(self._listeners) > known
        if self._listeners and (is_new or time.monotonic() > self._sent_at + _HEARTBEAT):
            self._send(msgspec.msgpack.encode(news))
        self._position = news.position
        return news

    def _send(self, message: bytes) -> None:
        self._sent_at = time.monotonic()
        for listener in list(self._listeners):
            try:
                listener.sendall(len(message).to_bytes(_LENGTH) + message)
            except OSError:  # it has missed news, so it must start again
                self._listeners.remove(listener)
                listener.close()

    def close(self) -> None:
        self._release.close()
        for listener in self._listeners:
            listener.close()


def _remove(path: Path, inode: int) -> None:
    """Unless another process has taken over."""
    with suppress(OSError):
        if path.stat().st_ino == inode:
            path.unlink()


class _Listener:
    def __init__(self, path: Path) -> None:
        with ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._socket.settimeout(SILENCE)
            self._socket.connect(str(path))
            stack.pop_all()
        self._received = bytearray()
        self._last, self._heard_at = News(), time.monotonic()

    def read(self, timeout: float) -> News:
        self._socket.settimeout(timeout)
        try:
            if not (more := self._socket.recv(2**18)):
                raise ConnectionResetError
        except TimeoutError:
            if time.monotonic() > self._heard_at + SILENCE:
                raise FrozenHolderError from None
        except ConnectionError:
            raise HolderGoneError from None
        else:
            self._received += more
            self._heard_at = time.monotonic()
        written: list[Written] = []
        received = self._received
        while len(received) >= (end := _LENGTH + int.from_bytes(received[:_LENGTH])):
            self._last = _decode(received[_LENGTH:end])
            written += self._last.written
            del received[:end]
        return News(self._last.server, self._last.position, written)

    def close(self) -> None:
        self._socket.close()
