"""Notes and progress, on standard error: standard output carries results alone."""

import errno
import io
import logging
import os
import re
import stat
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from operator import length_hint
from typing import Any, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

T = TypeVar("T")
ShowProgress = Callable[..., None]  # takes the steps done, their total or None, and any detail in words

SECONDS_BETWEEN_LOG_LINES = 15
console = Console(stderr=True, markup=False, emoji=False, highlight=False)
flags: dict[str, str] = {}  # while a command runs: the flag for each keyword of the Python API
prefix = ""  # of each line, in a process that shares the terminal with others
_is_quiet = ContextVar("is_quiet", default=False)


class _Output(io.FileIO):
    """A standard stream that outlives its reader, so that a closed pipe or terminal does not end a run."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            is_terminal = stat.S_ISCHR(os.fstat(self.fileno()).st_mode)
            if error.errno != (errno.EIO if is_terminal else errno.EPIPE):
                raise
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.fileno())
        return len(data)


def outlive_readers() -> None:
    """Call this first in a process. From when a reader has left, what is printed for it goes nowhere."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # or the next file that is opened would take its place
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__"):  # not one that a program has put in its place
            file = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
            # The escapes are for a class name that the terminal cannot spell.
            setattr(sys, name, io.TextIOWrapper(file, stream and stream.encoding, "backslashreplace", None, True))


def reworded(text: str) -> str:
    """Messages name keywords in backticks, such as `work_dir`. Under the command line, those become its flags."""
    return re.sub(r"`(\w+)`", lambda match: flags.get(match[1], match[0]), text)


@contextmanager
def quiet() -> Iterator[None]:
    """In this thread, notes go to the logger "ciou_plugin" as information, and no progress is shown."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def note(text: str) -> None:
    """Tell the user something. Of several processes, only the first speaks."""
    if _is_quiet.get():
        logging.getLogger("ciou_plugin").info(text)
    else:
        console.print(textwrap.indent(reworded(text), prefix), soft_wrap=True)


@contextmanager
def progress_bar(title: str) -> Iterator[ShowProgress]:
    """A bar on a terminal, and a line now and then in a log."""
    has_bar, last_line = console.is_terminal and not (prefix or _is_quiet.get()), time.monotonic()
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(escape(title), total=None)

    def show(done: int, total: int | None, detail: str = "") -> None:
        nonlocal last_line
        text = f"{title} {done}/{total or '?'} {detail}".rstrip()
        if has_bar:
            bar.update(task, completed=done, total=total, description=escape(text))
        elif time.monotonic() - last_line > SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            note(text)

    with bar if has_bar else nullcontext():
        yield show


def track(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """`total` is for items that do not know their own number."""
    total = total or length_hint(items) or None
    with progress_bar(title) as show:
        for done, item in enumerate(items, start=1):
            yield item
            show(done, total)
