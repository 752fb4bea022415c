"""Bounded pools of threads for passes. Unlike the standard executor's, these threads never hold up an exit."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadPool:
    """Starts up to `size` threads, as they are needed."""

    def __init__(self, name: str, size: int) -> None:
        self._name = f"gapless {name}"
        self._size = size
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._closed = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._waiting.append((future, work))
            self._unfinished += 1
            if len(self._threads) < min(self._size, self._unfinished):
                self._threads.append(thread := threading.Thread(target=self._work, name=self._name, daemon=True))
                thread.start()
            self._changed.notify()
        return future

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                future, work = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
            del future, work  # an idle thread must not keep its last snapshot or error alive
            with self._changed:
                self._unfinished -= 1

    def close(self) -> list[threading.Thread]:
        """Drop the work that has not begun. Returns the threads, to wait for."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            return list(self._threads)
