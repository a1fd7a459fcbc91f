"""What is known of image files, kept in the user's cache folder so that an unchanged file is not read again."""

# Paths of images stay text: a Path for each of 100,000 files takes a second at every step.
# ruff: noqa: PTH111, PTH116, PTH120, PTH123

import hashlib
import io
import os
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ciou_plugin.data.records import PixelRange, Storage, Unreadable
from ciou_plugin.progress import Bar

FOLDER = "images-2"  # raise the number with any change to Facts, or to what `measure` finds
TICK_NS = 10_000_000  # two changes to a file within this time may get the same time stamp
IMAGES_A_STEP = 16  # of the progress bar, which takes longer to move than a known image to check
UNUSED_SECONDS = 90 * 24 * 3600


class Facts(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Of one sound image file."""

    length: int  # in bytes. While this and the next two stay the same, the file counts as unchanged
    modified: int
    changed: int  # `cp -p` and unpacking restore the time of modification, but not this one
    width: int  # after the EXIF rotation
    height: int
    storage: Storage
    extremes: PixelRange | None
    digest: bytes | None  # SHA-256 of the file, where that has been asked for


class ImageCache:
    """Examines image files. With `digests` it reads them whole, and otherwise only as much as gives their size."""

    def __init__(self, digests: bool) -> None:
        self._digests = digests
        self._seen: dict[str, Facts | Unreadable] = {}

    def examine(self, paths: Sequence[str]) -> list[Facts | Unreadable]:
        """The paths are absolute."""
        if new := [path for path in dict.fromkeys(paths) if path not in self._seen]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Pillow's, of large images and of odd metadata
                self._examine_all(new)
        return [self._seen[path] for path in paths]

    def _examine_all(self, paths: list[str]) -> None:
        """One cache file serves the folder that they all lie in. What is read before an interruption is kept."""
        folder = os.path.dirname(os.path.commonprefix(paths))
        file = cache_folder() / FOLDER / hashlib.sha256(os.fsencode(folder)).hexdigest()
        table, news = _load(file), False
        try:
            with Bar("Checking images") as bar:
                for done, path in enumerate(paths, 1):
                    known = table.get(key := os.fsencode(path[len(folder) :]))
                    facts = self._seen[path] = self._examine(path, known)
                    if facts is not known and isinstance(facts, Facts):
                        table[key], news = facts, True
                    if not done % IMAGES_A_STEP:
                        bar.update(done, len(paths))
        finally:
            if news:
                _save(file, table)

    def _examine(self, path: str, known: Facts | None) -> Facts | Unreadable:
        try:
            status = os.stat(path)
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if known and (known.length, known.modified, known.changed) == stamp and (known.digest or not self._digests):
                return known
            if 0 <= time.time_ns() - status.st_ctime_ns < TICK_NS:
                time.sleep(TICK_NS / 1e9)
            return self._read(path, stamp)
        except OSError as error:
            return Unreadable(f"cannot be read ({error.strerror})", "restore the file, or the right to read it")

    def _read(self, path: str, stamp: tuple[int, int, int]) -> Facts | Unreadable:
        from ciou_plugin.data import pixels  # scoring a results file opens no image, and needs no Pillow

        with open(path, "rb") as file:
            data = file.read() if self._digests else None
            try:
                width, height, storage, extremes = pixels.measure(file if data is None else io.BytesIO(data))
            except Unreadable as error:
                return Unreadable(error.cause, error.remedy)  # a copy, as the traceback holds the file's bytes
        return Facts(*stamp, width, height, storage, extremes, None if data is None else hashlib.sha256(data).digest())


def cache_folder() -> Path:
    """The user's, for whatever can be made or fetched again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ciou-plugin")


def _load(file: Path) -> dict[bytes, Facts]:
    """A cache that cannot be read or written only costs time."""
    with suppress(OSError):
        os.utime(file)  # it is in use
    try:
        return msgspec.msgpack.decode(file.read_bytes(), type=dict[bytes, Facts])
    except (OSError, msgspec.DecodeError):
        return {}


def _save(file: Path, table: dict[bytes, Facts]) -> None:
    """Several processes may do this at once. Entries that have long gone unused are removed."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(msgspec.msgpack.encode(table))
        Path(draft.name).replace(file)
        for other in os.scandir(file.parent):
            if other.stat().st_mtime < time.time() - UNUSED_SECONDS:
                Path(other.path).unlink()
