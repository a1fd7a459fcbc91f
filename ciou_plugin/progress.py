"""Notes and progress, on standard error: standard output carries results alone."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

SECONDS_BETWEEN_LOG_LINES = 15
console = Console(stderr=True, markup=False, emoji=False, highlight=False)


def note(text: str) -> None:
    """Tell the user something. Of several processes, only the first speaks."""
    console.print(text, soft_wrap=True)


class Bar:
    """A progress bar on a terminal, and a line now and then in a log."""

    def __init__(self, title: str) -> None:
        self._title, self._last_line = title, time.monotonic()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(title, total=None, detail="")

    def __enter__(self) -> Bar:
        if console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def update(self, done: int, total: int, detail: str = "") -> None:
        self._bar.update(self._task, completed=done, total=total, detail=detail)
        if not console.is_terminal and time.monotonic() - self._last_line > SECONDS_BETWEEN_LOG_LINES:
            self._last_line = time.monotonic()
            note(f"{self._title} {done}/{total} {detail}".rstrip())


def track(items: Iterable[T], total: int, title: str) -> Iterator[T]:
    with Bar(title) as bar:
        for done, item in enumerate(items, start=1):
            yield item
            bar.update(done, total)
