"""Lets work reach a safe place before SIGTERM or Ctrl-C ends it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_received: list[int] = []


class Terminated(SystemExit):
    """The program is ending on a signal, and not by some code's own `sys.exit`."""


class Stalled(Terminated):
    """A call hung while a signal was held back."""


def received() -> int:
    """Returns the signal that `deferred` is holding back, or 0."""
    return _received[0] if _received else 0


def stop(number: int, _frame: object = None) -> NoReturn:
    """Ends the program as the signal asks, by an exception, so that everything is closed."""
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


@contextmanager
def deferred(message: str = "") -> Iterator[None]:
    """Holds both signals back until the block ends. A second Ctrl-C acts at once.

    A second SIGTERM does not: under Slurm, a rank gets one directly and one from its launcher.
    """

    def hold(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in _received:
            stop(number)
        if message and not _received:
            # The interrupted code may be in the middle of writing to `sys.stderr`.
            os.write(2, f"\n{message}\n".encode())
        _received.append(number)

    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, hold)
    try:
        yield
        if received():
            stop(received())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()
