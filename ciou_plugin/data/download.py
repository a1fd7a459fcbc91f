"""Fetching COCO 2017 into a folder. A file or folder takes its final name only when it is whole."""

import shutil
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from ciou_plugin.data.transfer import download_file
from ciou_plugin.errors import UserError
from ciou_plugin.files import locked
from ciou_plugin.progress import note, track


def download(folder: Path, splits: Sequence[str], mirror: str) -> None:
    """Get whatever `folder` lacks of `splits`. Nothing that is already there is changed."""
    archives = {"annotations/annotations_trainval2017.zip": [f"annotations/instances_{s}2017.json" for s in splits]}
    archives |= {f"zips/{split}2017.zip": [f"{split}2017"] for split in splits}
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / ".download"
    with locked(folder / ".download.lock", f"Another download into {folder} is running: wait for it to end."):
        for address, names in archives.items():
            if wanted := [name for name in names if not _is_there(folder / name)]:
                url, archive = f"{mirror.rstrip('/')}/{address}", scratch / address
                download_file(url, archive, "check the network, or pass `mirror`", room=2)
                _unpack(archive, wanted, folder)
        if not any(scratch.rglob("*.part")):
            shutil.rmtree(scratch, ignore_errors=True)


def _is_there(path: Path) -> bool:
    if there := path.is_file() or any(path.glob("*")):
        note(f"{path} is there already, and is left as it is.")
    return there


def _unpack(archive: Path, wanted: Sequence[str], folder: Path) -> None:
    staging = archive.with_suffix("")
    try:
        with zipfile.ZipFile(archive) as zipped:
            for name in wanted:
                members = [each for each in zipped.namelist() if f"{each}/".startswith(f"{name}/")]
                if not members:
                    raise zipfile.BadZipFile(f"it holds no {name}")
                for member in track(members, len(members), f"Unpacking {name}"):
                    zipped.extract(member, staging)  # checks the CRC-32, and writes nothing outside `staging`
                (folder / name).parent.mkdir(exist_ok=True)
                (staging / name).rename(folder / name)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        archive.unlink()
        raise UserError(f"{archive.name} is unsound ({error}): run this again, or pass `mirror`.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    archive.unlink()
