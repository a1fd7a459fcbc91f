"""The folders that commands write to."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ciou_plugin.errors import UserError
from ciou_plugin.files import check_writable, locked

WORK_DIRS = Path("work_dirs")
MARK = ".comparison"


def check_folder(folder: Path | None) -> None:
    if folder and folder.is_file():
        raise UserError(f"{folder} is a file: name a folder with `work_dir`.")
    check_writable(folder)


def refuse_if_used(folder: Path | None, keyword: str = "work_dir") -> None:
    """Refuse a folder that holds anything, or cannot be written."""
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds other files: name a new or empty folder with `{keyword}`.")
    check_writable(folder)


def fresh(named: Path | None, default: Path) -> Path:
    """The named folder, which must be new or empty, or else a new one called after `default`."""
    if named is None:
        return create_new(default)
    refuse_if_used(named)
    named.mkdir(parents=True, exist_ok=True)
    return named


@contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """Hold a comparison's folder for one command. It must be new, empty, or have been claimed before."""
    mark = folder / MARK
    if not mark.exists():
        fresh(folder, folder)
        mark.touch()
    with locked(folder / ".lock", f"Another command is at work in {folder}: wait for it, or name another `work_dir`."):
        yield


def numbered(folder: Path) -> Iterator[Path]:
    yield folder
    for number in itertools.count(2):
        yield folder.with_name(f"{folder.name}_{number}")


def create_new(base: Path) -> Path:
    """Create the first of BASE, BASE_2, ... that does not exist. Runs that start together get one each."""
    check_writable(base.parent)
    base.parent.mkdir(parents=True, exist_ok=True)
    for folder in numbered(base):
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
