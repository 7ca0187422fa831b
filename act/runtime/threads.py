"""Threads for calls that may hang, such as a user's simulator or a server's answer."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from act.runtime import signals

T = TypeVar("T")

SECONDS_OF_GRACE = 10.0
"""How long a call may go on after a signal, before it is taken to hang."""
_SECONDS_TO_LEAVE = 2
_POLL_SECONDS = 0.5


class DaemonPool:
    """A thread pool that, unlike `ThreadPoolExecutor`, lets the program end while a call hangs."""

    def __init__(self, size: int) -> None:
        self._waiting: SimpleQueue[tuple[Future[Any], Callable[..., Any], Any] | None] = (
            SimpleQueue()
        )
        self._threads = [Thread(target=self._work, daemon=True) for _ in range(size)]
        self._closed = False
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._waiting.put((future, function, arguments))
        return future

    def map(self, function: Callable[..., T], *iterables: Iterable[Any]) -> Iterator[T]:
        return _results([self.submit(function, *each) for each in zip(*iterables, strict=False)])

    def close(self, seconds: float = _SECONDS_TO_LEAVE) -> None:
        self._closed, deadline = True, time.monotonic() + seconds
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while (job := self._waiting.get()) and not self._closed:
            future, function, arguments = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)


def _results(futures: list[Future[T]]) -> Iterator[T]:
    futures.reverse()
    try:
        while futures:
            stalled = 0.0
            while not wait(futures[-1:], _POLL_SECONDS).done:
                if signals.received():
                    stalled += _POLL_SECONDS
                if stalled >= SECONDS_OF_GRACE:
                    raise signals.Stalled(128 + signals.received())
            yield futures.pop().result()
    finally:
        for future in futures:
            future.cancel()
