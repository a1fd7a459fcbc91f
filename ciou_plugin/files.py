"""Writing files so that a crash or a full disk never leaves half of one, and our own versioned JSON files."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ciou_plugin.errors import UserError

FORMAT = 1


def check_writable(*paths: Path | None) -> None:
    """Call this before any long work, with each file or folder that it will write. They need not exist yet."""
    for path in filter(None, paths):
        nearest = next(each for each in (path.absolute(), *path.absolute().parents) if os.path.lexists(each))
        folder = nearest.parent if nearest == path.absolute() and nearest.is_file() else nearest
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(
                f"{path} cannot be written ({folder}: {error.strerror}): name another place for it, "
                "or run this from a folder that you can write to."
            ) from None


def check_new_file(keyword: str, path: Path | None, *suffixes: str, force: bool | None = None) -> None:
    """The same for a file that must not exist yet. `force` is None where the caller has no such option."""
    if path and (path.suffix.lower() not in suffixes or path.is_dir()):
        raise UserError(f"`{keyword}` is {path}: end its name in {' or '.join(suffixes)}.")
    if path and path.exists() and not force:
        other_way = "remove that file" if force is None else "add `force` to replace it"
        raise UserError(f"{path} exists already: give `{keyword}` another name, or {other_way}.")
    check_writable(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It becomes `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def read_stored(path: Path) -> dict:
    """One of our own JSON files, without its format number."""
    stored = json.loads(path.read_bytes())
    if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
        raise UserError(f"{path} was written by another program or a newer ciou-plugin: use another work folder.")
    return stored


def write_stored(path: Path, values: Mapping) -> None:
    write_text(path, json.dumps({"format": FORMAT, **values}, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


@contextmanager
def locked(path: Path, refusal: str, seconds: float = 0) -> Iterator[None]:
    """Hold the lock file `path`, waiting that long for it. The system releases it however the process ends."""
    from filelock import FileLock, Timeout  # it imports asyncio, which commands that only read need not wait for

    try:
        lock = FileLock(path).acquire(timeout=seconds)
    except Timeout:
        raise UserError(refusal) from None
    with lock:
        yield
