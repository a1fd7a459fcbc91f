"""The files that describe a YOLO data set: a data.yaml, Darknet's obj.data, or a file of class names."""

# ruff: noqa: PTH100, PTH110

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from ciou_plugin.data.formats import coco, folders
from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES, files_at, split_of
from ciou_plugin.errors import UserError

NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels")  # LabelImg's and Label Studio's, CVAT's, and Roboflow's
IMAGE_LIST = re.compile(rf"\s*.*({'|'.join(IMAGE_SUFFIXES)})\s*$", re.I | re.M)


class DataFile(msgspec.Struct):
    """What is stated about a data set, under the keys of a data.yaml."""

    names: dict[int, str] = {}
    nc: int = 0
    entries: dict[str, list[str]] = {}  # each split's folders and lists of images. If empty, folders' names tell
    path: str = ""  # where the entries start
    kpt_shape: list[int] = []
    roboflow: Any = None
    task: str | None = None
    box_format: str | None = None


DARKNET = DataFile(path="..")  # its paths start from the folder above obj.data


def file_and_split(path: Path) -> tuple[Path, str]:
    """A file that describes several splits stands for the validation split, and FILE#train or FILE#test for others."""
    name, _, split = path.name.rpartition("#")
    return (path.with_name(name), split) if name and split in ("train", "val", "test") else (path, "val")


def is_data_file(path: Path) -> bool:
    file = file_and_split(path)[0]
    return file.suffix.lower() in (".yaml", ".yml", ".data", ".names") or file.name in NAME_FILES


def read_data_file(file: Path) -> DataFile:
    """A file of class names has entries only where lists such as train.txt and valid.txt lie beside it."""
    if file.suffix.lower() in (".yaml", ".yml"):
        stated = _read_yaml(file)
    elif file.suffix == ".data":
        stated = _darknet_keys(file) | {"path": ".."}
        if not (place := locate(stated.get("names", "obj.names"), file, DARKNET)):
            raise UserError(f"{file} leads to no file of class names: correct its line `names =`.")
        stated["names"] = _read_names(place)
    else:
        lists = [path for path in files_at(file.parent, 0, "*.txt") if path.stem.lower() in folders.SPLIT_WORDS]
        stated = {path.stem.lower(): path.name for path in lists if IMAGE_LIST.match(folders.beginning(path))}
        if len(stated) < 2:
            return DataFile(dict(enumerate(_read_names(file))))
        stated["names"] = _read_names(file)
    entries = stated["entries"] = {}
    for key, split in folders.SPLIT_WORDS.items():
        if key in stated and key != "eval":  # which is Darknet's choice of a metric
            entries.setdefault(split, [stated[key]] if isinstance(stated[key], str) else stated[key])
    if isinstance(stated.get("names"), list):
        stated["names"] = dict(enumerate(stated["names"]))
    try:
        data = msgspec.convert(stated, DataFile, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is no YOLO data file, so correct this: {error}.") from None
    data.names = data.names or {index: f"class_{index}" for index in range(min(data.nc, coco.MAX_CLASSES + 1))}
    if not data.names or not entries:
        raise UserError(f"{file} is no YOLO data file: give it `train:` and `val:` paths, and a list of `names:`.")
    if data.nc not in (0, len(data.names)):
        raise UserError(f"{file} has `nc: {data.nc}` but {len(data.names)} names: correct one of them.")
    return data


def _read_names(file: Path) -> list[str]:
    names = [line.strip() for line in folders.read_text(file).rstrip().splitlines()]
    if "" in names:
        line = names.index("") + 1
        raise UserError(f"Line {line} of {file} is blank: remove it, or write the name of class {line - 1} there.")
    return names


def _read_yaml(file: Path) -> dict[str, Any]:
    """The keys that have a value. Every value is text, so that a class may be named "no" or "010"."""
    import yaml  # type: ignore[import-untyped, unused-ignore]

    try:
        stated = yaml.load(folders.read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML ({' '.join(str(error).split())[:200]}): correct it.") from None
    pairs = stated.items() if isinstance(stated, dict) else ()
    return {key.lower(): value for key, value in pairs if value not in ("", "null", "~", [])}


def locate(entry: str, file: Path, data: DataFile) -> Path | None:
    """Where a path in `file` leads.

    Data are often moved away from the paths that they were saved with. So the leading folders that the path shares
    with the training and validation splits' may stand for the file's own folder, and so may Roboflow's `../`.
    """

    def parts_of(path: str) -> tuple[str, ...]:
        return Path(data.path.replace("\\", "/"), path.replace("\\", "/")).parts

    here, parts = Path(os.path.abspath(file.parent)), parts_of(entry)
    others = [parts_of(each) for split in ("train", "val") for each in data.entries.get(split, ())]
    shared = max(len(os.path.commonprefix([parts, *others])), parts.count(".."))
    split = split_of(entry.replace("\\", "/").split("/")[-3:])
    tails = [parts[start:] for start in range(1, min(shared + 1, len(parts)))]
    moved = [here.joinpath(*tail) for tail in tails if not split or split_of(tail) == split]
    bases = [here, here.parent, here / "datasets", Path.cwd()] if data.path not in ("", ".", "..") else [here]
    stated, near = (
        next((Path(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)
        for paths in ([base.joinpath(*parts) for base in bases], moved)
    )
    if stated and near and here not in stated.parents and not stated.samefile(near) and not data.roboflow:
        raise UserError(
            f"{file} leads to {stated}, but {near} lies beside it, as in a copy of the data: "
            "write its paths from its own folder to read the copy, or move it away from there to read the other."
        )
    return (near or stated) if data.roboflow else (stated or near)


def _darknet_keys(file: Path) -> dict[str, Any]:
    return dict(re.findall(r"^\s*(\w+)[ \t]*=[ \t]*(.*\S)", folders.beginning(file), re.M))


def has_its_lists(file: Path) -> bool:
    """Whether a .data file's lists exist. Darknet comes with such files for other data sets."""
    stated = _darknet_keys(file)
    return "names" in stated and any(locate(stated[key], file, DARKNET) for key in stated.keys() & folders.SPLIT_WORDS)
