"""Fetching COCO 2017 into a folder that `--data` reads.

An archive is held to the length that the server states, and each file in it to the archive's own CRC-32. A file or
folder takes its final name only when it is whole.
"""

from __future__ import annotations

import shutil
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import requests

from ciou_plugin.data.transfer import Remote, ask, fetch
from ciou_plugin.errors import UserError
from ciou_plugin.files import locked
from ciou_plugin.progress import note, track

SCRATCH = ".download"
UNPACKED_SIZE = 2.1  # for each byte of an archive, at most, as a guess before its list of files can be read


@dataclass(frozen=True)
class Archive(Remote):
    wanted: tuple[str, ...]  # the files and folders to take from it


def download(folder: Path, splits: Sequence[str], mirror: str) -> None:
    """Get whatever `folder` lacks of `splits`. Nothing that is already there is changed."""
    folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another download into {folder} is running: wait for it to end."
    with locked(folder / f"{SCRATCH}.lock", busy), requests.Session() as session:
        archives = [
            _ask(session, f"{mirror.rstrip('/')}/{name}", wanted, folder / SCRATCH)
            for name, wanted in _lacking(folder, splits).items()
        ]
        _check_space(folder, _peak_bytes(archives))
        for archive in archives:
            fetch(session, archive, "run this again to resume it")
            _unpack(archive, folder)
            archive.path.unlink()
        if (folder / SCRATCH).exists() and not any((folder / SCRATCH).iterdir()):
            (folder / SCRATCH).rmdir()


def _lacking(folder: Path, splits: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """For each archive's address under the mirror, what is still needed from it."""
    parts = {"annotations/annotations_trainval2017.zip": [f"annotations/instances_{s}2017.json" for s in splits]}
    parts |= {f"zips/{split}2017.zip": [f"{split}2017"] for split in splits}
    lacking: dict[str, tuple[str, ...]] = {}
    for archive, names in parts.items():
        for name in names:
            path = folder / name
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                note(f"{path} is there already, and is left as it is.")
            else:
                lacking[archive] = (*lacking.get(archive, ()), name)
    return lacking


def _ask(session: requests.Session, url: str, wanted: tuple[str, ...], scratch: Path) -> Archive:
    remote = ask(session, url, scratch / PurePosixPath(url).name, "check the network, or pass --mirror URL")
    if not remote.size:
        raise UserError(f"The server does not say how large {url} is, so it cannot be verified: pass --mirror URL.")
    return Archive(**vars(remote), wanted=wanted)


def _peak_bytes(archives: Sequence[Archive]) -> int:
    """The most disk that is needed at any time, as each archive is removed once it is unpacked."""
    used = peak = 0
    for archive in archives:
        unpacked = archive.size * (UNPACKED_SIZE if archive.wanted[0].endswith(".json") else 1)
        peak = max(peak, used + round(unpacked) + archive.size - archive.fetched)
        used += round(unpacked) - archive.fetched
    return peak


def _check_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{folder} has {free / 1e9:,.1f} GB free and {needed / 1e9:,.1f} GB are needed: "
            "make room, choose another folder, or get only the small part with --split val."
        )


def _unpack(archive: Archive, folder: Path) -> None:
    staging = archive.path.with_name("unpacking")
    shutil.rmtree(staging, ignore_errors=True)  # left by a run that was killed
    try:
        if archive.fetched != archive.size:
            raise zipfile.BadZipFile("it is longer than the server said")
        with zipfile.ZipFile(archive.path) as zipped:
            members = _members(zipped, archive.wanted)
            _check_space(folder, sum(member.file_size for member in members))
            for member in track(members, len(members), f"Unpacking {PurePosixPath(archive.url).name}"):
                zipped.extract(member, staging)  # checks the CRC-32, stops at the stated size, and makes no link
        for name in archive.wanted:
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).rename(folder / name)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        archive.path.unlink(missing_ok=True)
        raise UserError(
            f"The copy of {archive.url} is unsound ({error}) and was removed: run this again, or pass --mirror URL."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _members(zipped: zipfile.ZipFile, wanted: Sequence[str]) -> list[zipfile.ZipInfo]:
    files = [member for member in zipped.infolist() if not member.is_dir()]
    for member in files:
        if member.filename.startswith("/") or ".." in member.filename.replace("\\", "/").split("/"):
            raise zipfile.BadZipFile(f"{member.filename!r} would land outside the folder")
    members = []
    for name in wanted:
        if not (found := [member for member in files if f"{member.filename}/".startswith(f"{name}/")]):
            raise zipfile.BadZipFile(f"it holds no {name}")
        members += found
    return members
