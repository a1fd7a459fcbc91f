"""Writing a job as a short config, without harm to the files that it builds on."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ciou_plugin.engine.folders import check_writable
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.discovery import open_host
from ciou_plugin.hosts.keys import refuse_lost_options
from ciou_plugin.hosts.protocol import Job

_opened: list[set[str]] = []  # while a config is being read: the files that it opens


def check_destination(job: Job, output: Path, force: bool = False) -> None:
    """Call this before any long work that ends in writing the job as a config."""
    if output.resolve() == Path(job.config).resolve():
        raise _builds_on(output)
    check_writable(output)
    host = open_host(job.config)
    with _files_opened(watch=output.exists()) as bases:
        wanted = host.suffixes(job.config)
    if output.suffix not in wanted:
        raise UserError(f"{output} must be a config in the same format as {job.config}: end its name in {wanted[0]}.")
    if any(os.path.exists(name) and output.samefile(name) for name in bases):  # noqa: PTH110
        raise _builds_on(output)
    if output.exists() and not force:
        raise UserError(f"{output} exists: give -o another name, or remove that file (`ciou adapt` takes --force).")


def _builds_on(output: Path) -> UserError:
    return UserError(f"The new config builds on {output}, so it cannot replace it: give -o another name.")


def write_config(job: Job, output: Path, force: bool = False, classes: Sequence[str] | None = None) -> list[str]:
    """Returns a line for each change, and for each part that could not be changed."""
    check_destination(job, output, force)
    host = open_host(job.config)
    refuse_lost_options(host.describe(job).lost_options)
    return host.adapt(job, output, classes) or ["Nothing to change: the config already has what was asked for."]


@contextmanager
def _files_opened(watch: bool) -> Iterator[set[str]]:
    """A config in Python can inherit in any way, so the one sure list of its bases is of the files that it opens."""
    if watch:
        _watch_files()
    _opened.append(set())
    try:
        yield _opened[-1] if watch else set()
    finally:
        _opened.pop()


@cache
def _watch_files() -> None:
    def note_file(event: str, arguments: tuple[Any, ...]) -> None:
        if _opened and event == "open" and isinstance(arguments[0], str | Path):
            _opened[-1].add(os.fspath(arguments[0]))

    sys.addaudithook(note_file)
