"""Fetching files, and COCO 2017. A file or folder takes its final name only when it is whole.

A broken transfer is picked up again, also by a later run, and is never joined to another version of the file.
pooch and parfive start again, resumable-urlretrieve joins versions, and pypdl would bring in aiohttp.
"""

import shutil
import time
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import requests
from filelock import FileLock

from ciou_plugin.errors import UserError
from ciou_plugin.files import locked
from ciou_plugin.progress import ShowProgress, note, progress_bar, track

SECONDS_TO_ANSWER = 30
PAUSES = (0, 1, 3, 10)  # seconds before each further try, for as long as none gets further
MB = 10**6
REMEDY = "check the address and the network, or download the file yourself and give its path"


def download(folder: Path, splits: Sequence[str], mirror: str) -> None:
    """Get whatever `folder` lacks of `splits`. Nothing that is already there is changed."""
    archives = {"annotations/annotations_trainval2017.zip": [f"annotations/instances_{s}2017.json" for s in splits]}
    archives |= {f"zips/{split}2017.zip": [f"{split}2017"] for split in splits}
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / ".download"
    with locked(folder / ".download.lock", f"Another download into {folder} is running: wait for it to end."):
        for address, names in archives.items():
            there = [name for name in names if (folder / name).is_file() or any((folder / name).glob("*"))]
            for name in there:
                note(f"{folder / name} is there already, and is left as it is.")
            if wanted := [name for name in names if name not in there]:
                url, archive = f"{mirror.rstrip('/')}/{address}", scratch / address
                download_file(url, archive, "check the network, or pass `mirror`", room=2)
                _unpack(archive, wanted, folder)
        if not any(scratch.rglob("*.part")):
            shutil.rmtree(scratch, ignore_errors=True)


def _unpack(archive: Path, wanted: Sequence[str], folder: Path) -> None:
    staging = archive.with_suffix("")
    try:
        with zipfile.ZipFile(archive) as zipped:
            for name in wanted:
                members = [each for each in zipped.namelist() if f"{each}/".startswith(f"{name}/")]
                if not members:
                    raise zipfile.BadZipFile(f"it holds no {name}")
                for member in track(members, f"Unpacking {name}"):
                    zipped.extract(member, staging)  # checks the CRC-32, and writes nothing outside `staging`
                (folder / name).parent.mkdir(exist_ok=True)
                (staging / name).rename(folder / name)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        archive.unlink()
        raise UserError(f"{archive.name} is unsound ({error}): run this again, or pass `mirror`.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    archive.unlink()


def download_file(url: str, path: Path, remedy: str = REMEDY, room: float = 1) -> None:
    """`path` appears once it is whole, and is left alone if it exists. Of several processes, one fetches it.

    The disk must have `room` times the file's size free.
    """
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    part, version, lock = (path.with_name(f".{path.name}.{ending}") for ending in ("part", "version", "lock"))
    pauses, furthest = list(PAUSES), 0
    with FileLock(lock), progress_bar(f"Downloading {path.name}") as show:
        while not path.exists():
            try:
                _fetch_rest(url, part, version, room, show)
                part.replace(path)
                version.unlink()
            except requests.RequestException as error:
                if (fetched := part.stat().st_size if part.exists() else 0) > furthest:
                    pauses, furthest = list(PAUSES), fetched
                refused = error.response is not None and error.response.status_code < 500
                if refused or not part.exists() or not pauses:
                    cause = "no connection" if error.response is None else str(error).partition(" for url")[0]
                    resume = "run this again to resume it, " if part.exists() and not refused else ""
                    raise UserError(f"{url} cannot be fetched ({cause}): {resume}{remedy}.") from None
                time.sleep(pauses.pop(0))


def _fetch_rest(url: str, part: Path, version: Path, room: float, show: ShowProgress) -> None:
    """The file `version` holds the server's name for what `part` is a part of."""
    headers = {"Accept-Encoding": "identity"}  # or lengths and ranges would count other bytes
    start = max(part.stat().st_size - 1, 0) if part.exists() else 0  # servers refuse an empty range
    if start and version.exists() and (known := version.read_text()):
        headers |= {"Range": f"bytes={start}-", "If-Range": known}
    with requests.get(url, headers=headers, stream=True, timeout=SECONDS_TO_ANSWER) as answer:
        answer.raise_for_status()
        start *= answer.status_code == requests.codes.partial_content
        size = start + int(answer.headers.get("Content-Length", 0))
        needed, free = (room * size - start) / 1e9, shutil.disk_usage(part.parent).free / 1e9
        if needed > free:
            raise UserError(f"{part.parent} has {free:,.1f} GB free and {needed:,.1f} GB are needed: make room.")
        with part.open("ab") as file:
            file.truncate(start)
            if not start:
                tag = answer.headers.get("ETag", "")  # If-Range takes no weak tag
                version.write_text(tag if tag.startswith('"') else answer.headers.get("Last-Modified", ""))
            for chunk in answer.iter_content(2**16):
                file.write(chunk)
                show(file.tell() // MB, max(size, file.tell()) // MB, "MB")
    if part.stat().st_size < size:
        raise requests.ConnectionError
