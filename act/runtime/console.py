"""Notices and progress on standard error."""

import ctypes
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 20
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spells out control characters, so that a user's or model's text cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def notice(message: str) -> None:
    _console.print(printable(message))


class _Diversion:
    """Sends standard output to standard error, for all threads, while any block is inside it."""

    def __init__(self) -> None:
        self._lock, self._blocks, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                sys.stdout.flush()
                # The descriptor too, for C libraries and child processes.
                kept = os.dup(1)
                os.dup2(2, 1)
                self._undo.callback(os.close, kept)
                self._undo.callback(os.dup2, kept, 1)
                if os.name == "posix":
                    self._undo.callback(_libc().fflush, None)
                self._undo.enter_context(redirect_stdout(sys.stderr))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._undo.close()


_diversion = _Diversion()
_libc = cache(lambda: ctypes.CDLL(None))


def printing_to_stderr() -> _Diversion:
    """Returns a context for a user's code, so that what it prints does not mix with results."""
    return _diversion


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, note="")`. Shows a bar on a terminal, and spaced lines in a log."""
    label = printable(label)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=_console,
        disable=not _console.is_terminal,
        redirect_stdout=False,
        speed_estimate_period=600,
    )
    task = bar.add_task(label, total=total, note="")
    started = shown = time.monotonic()
    done = 0

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, shown
        done += count
        bar.update(task, completed=done, note=printable(note))
        now = time.monotonic()
        if bar.disable and done and (done == total or now - shown >= _SECONDS_BETWEEN_LINES):
            shown = now
            left = timedelta(seconds=round((now - started) * max(total - done, 0) / done))
            notice(f"{label}: {done}/{total}, {left} left  {note}".rstrip())

    with bar:
        yield advance
