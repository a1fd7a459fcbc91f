"""What is known of image files, kept in the user's cache folder so that an unchanged file is not read again."""

import hashlib
import io
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ciou_plugin.data.records import PixelRange, Storage, Unreadable
from ciou_plugin.progress import progress_bar

FOLDER = "images-3"  # raise the number with any change to Facts, or to what `measure` finds
TICK_NS = 10_000_000  # two changes to a file within this time may get the same time stamp
IMAGES_A_STEP = 16  # of the progress bar, which takes longer to move than a known image to check
UNUSED_SECONDS = 90 * 24 * 3600


class Facts(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Of one image file. The defaults stand for one that was not examined, or is not sound."""

    width: int = 0  # after the EXIF rotation
    height: int = 0
    storage: Storage = Storage()
    extremes: PixelRange | None = None
    # The file's length and times, by which it counts as unchanged. `cp -p` and unpacking restore its time of
    # modification, but not that of its last change.
    stamp: tuple[int, ...] = ()
    digest: bytes = b""  # SHA-256 of the file, where that has been asked for
    error: Unreadable | None = None


UNKNOWN = Facts()


class ImageCache(msgspec.Struct):
    """Examines image files. With `digests` it reads them whole, and otherwise only as much as gives their size."""

    digests: bool
    _seen: dict[str, Facts] = {}

    def examine(self, paths: Sequence[str]) -> dict[str, Facts]:
        """The paths are absolute.

        One cache file serves the folder that they all lie in. What is read before an interruption is kept.
        """
        if not (paths := [path for path in paths if path not in self._seen]):
            return self._seen
        folder = os.path.dirname(os.path.commonprefix(paths))
        file = cache_folder() / FOLDER / hashlib.sha256(os.fsencode(folder)).hexdigest()
        table, news = _load(file), False
        try:
            with progress_bar("Checking images") as show:
                for done, path in enumerate(paths, 1):
                    known = table.get(key := os.fsencode(path[len(folder) :]), UNKNOWN)
                    facts = self._seen[path] = self._examine(path, known)
                    if facts is not known and not facts.error:
                        table[key], news = facts, True
                    if not done % IMAGES_A_STEP:
                        show(done, len(paths))
        finally:
            if news:
                _save(file, table)
        return self._seen

    def _examine(self, path: str, known: Facts) -> Facts:
        try:
            status = os.stat(path)
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if known.stamp == stamp and (known.digest or not self.digests):
                return known
            from ciou_plugin.data.pixels import measure  # scoring a results file needs no Pillow

            if 0 <= time.time_ns() - status.st_ctime_ns < TICK_NS:
                time.sleep(TICK_NS / 1e9)
            with open(path, "rb") as file:
                if not self.digests:
                    return Facts(*measure(file), stamp)
                data = file.read()
            return Facts(*measure(io.BytesIO(data)), stamp, hashlib.sha256(data).digest())
        except OSError as error:
            remedy = "restore the file, or the right to read it"
            return Facts(error=Unreadable(f"cannot be read ({error.strerror})", remedy))
        except Unreadable as error:
            return Facts(error=Unreadable(error.cause, error.remedy))  # a copy, as the traceback holds the file's bytes


def cache_folder() -> Path:
    """The user's, for whatever can be made or fetched again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ciou-plugin")


def _load(file: Path) -> dict[bytes, Facts]:
    """A cache that cannot be read or written only costs time."""
    table: dict[bytes, Facts] = {}
    with suppress(OSError, msgspec.DecodeError):
        table = msgspec.msgpack.decode(file.read_bytes(), type=dict[bytes, Facts])
        os.utime(file)  # it is in use
    return table


def _save(file: Path, table: dict[bytes, Facts]) -> None:
    """Several processes may do this at once. Entries that have long gone unused are removed."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(msgspec.msgpack.encode(table))
        Path(draft.name).replace(file)
        for other in file.parent.iterdir():
            if other.stat().st_mtime < time.time() - UNUSED_SECONDS:
                other.unlink()
