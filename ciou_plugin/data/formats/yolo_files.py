"""The files that describe a YOLO data set: a data.yaml, Darknet's obj.data, or a file of class names."""

import os
import re
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from ciou_plugin.data.formats import coco, folders
from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES, files_at, split_of
from ciou_plugin.errors import UserError, as_user_error

NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels")  # LabelImg's and Label Studio's, CVAT's, and Roboflow's
DARKNET_ROOT = ".."  # its paths start from the folder above obj.data
REMEDY = "give it `train:` and `val:` paths, and a list of `names:`"
IMAGE_LIST = re.compile(rf"\s*.*({'|'.join(IMAGE_SUFFIXES)})\s*$", re.I | re.M)


class DataFile(msgspec.Struct):
    """What is stated about a data set, under the keys of a data.yaml."""

    file: Path
    names: dict[int, str] = {}
    nc: int = 0
    entries: dict[str, list[str]] = {}  # each split's folders and lists of images. If empty, folders' names tell
    path: str = ""  # where the entries start
    kpt_shape: list[int] = []
    roboflow: Any = None
    task: str | None = None
    box_format: str | None = None

    def locate(self, entry: str) -> Path | None:
        """Where a path in the file leads.

        Data are often moved away from the paths that they were saved with. So the leading folders that the
        path shares with the training and validation splits' may stand for the file's own folder, and so may
        Roboflow's `../`.
        """

        def parts_of(path: str) -> tuple[str, ...]:
            return Path(self.path.replace("\\", "/"), path.replace("\\", "/")).parts

        here, parts = Path(os.path.abspath(self.file.parent)), parts_of(entry)
        others = [parts_of(each) for split in ("train", "val") for each in self.entries.get(split, ())]
        shared = max(len(os.path.commonprefix([parts, *others])), parts.count(".."))
        split = split_of(entry.replace("\\", "/").split("/")[-3:])
        tails = [parts[start:] for start in range(1, min(shared + 1, len(parts)))]
        moved = [here.joinpath(*tail) for tail in tails if not split or split_of(tail) == split]
        bases = [here, here.parent, here / "datasets", Path.cwd()] if self.path not in ("", ".", "..") else [here]
        stated, near = (
            next((Path(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)
            for paths in ([base.joinpath(*parts) for base in bases], moved)
        )
        if stated and near and here not in stated.parents and not stated.samefile(near) and not self.roboflow:
            raise UserError(
                f"{self.file} leads to {stated}, but {near} lies beside it, as in a copy of the data: "
                "write its paths from its own folder to read the copy, or move it away from there to read the other."
            )
        return (near or stated) if self.roboflow else (stated or near)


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
        stated = _darknet_keys(file) | {"path": DARKNET_ROOT}
        if not (place := DataFile(file, path=DARKNET_ROOT).locate(stated.get("names", "obj.names"))):
            raise UserError(f"{file} leads to no file of class names: correct its line `names =`.")
        stated["names"] = _read_names(place)
    else:
        lists = [path for path in files_at(file.parent, 0, "*.txt") if path.stem.lower() in folders.SPLIT_WORDS]
        stated = {path.stem.lower(): path.name for path in lists if IMAGE_LIST.match(folders.beginning(path))}
        if len(stated) < 2:
            return DataFile(file, dict(enumerate(_read_names(file))))
        stated["names"] = _read_names(file)
    entries = stated["entries"] = {}
    for key, split in folders.SPLIT_WORDS.items():
        if key in stated and key != "eval":  # which is Darknet's choice of a metric
            entries.setdefault(split, [stated[key]] if isinstance(stated[key], str) else stated[key])
    if isinstance(stated.get("names"), list):
        stated["names"] = dict(enumerate(stated["names"]))
    try:
        data = msgspec.convert(stated | {"file": file}, DataFile, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is no YOLO data file, so correct this: {error}.") from None
    data.names = data.names or {index: f"class_{index}" for index in range(min(data.nc, coco.MAX_CLASSES + 1))}
    if not data.names or not entries:
        raise UserError(f"{file} is no YOLO data file: {REMEDY}.")
    if data.nc not in (0, len(data.names)):
        raise UserError(f"{file} has `nc: {data.nc}` but {len(data.names)} names: correct one of them.")
    return data


def _read_names(file: Path) -> list[str]:
    names = [line.strip() for line in folders.read_text(file).rstrip().splitlines()]
    if not names:
        raise UserError(f"{file} is empty: write the class names into it, one a line, from class 0.")
    if "" in names:
        line = names.index("") + 1
        raise UserError(f"Line {line} of {file} is blank: remove it, or write the name of class {line - 1} there.")
    return names


def _read_yaml(file: Path) -> dict[str, Any]:
    """The keys that have a value. Every value is text, so that a class may be named "no" or "010"."""
    import yaml  # type: ignore[import-untyped, unused-ignore]

    with as_user_error(f"{file} is not valid YAML", "correct it"):
        stated = yaml.load(folders.read_text(file), yaml.BaseLoader)
    if stated is None:
        raise UserError(f"{file} is empty: {REMEDY}.")
    pairs = stated.items() if isinstance(stated, dict) else ()
    return {key.lower(): value for key, value in pairs if value not in ("", "null", "~", [])}


def _darknet_keys(file: Path) -> dict[str, Any]:
    return dict(re.findall(r"^\s*(\w+)[ \t]*=[ \t]*(.*\S)", folders.beginning(file), re.M))


def _has_its_lists(file: Path) -> bool:
    """Whether a .data file's lists exist. Darknet comes with such files for other data sets."""
    stated, locate = _darknet_keys(file), DataFile(file, path=DARKNET_ROOT).locate
    return "names" in stated and any(locate(stated[key]) for key in stated.keys() & folders.SPLIT_WORDS)


def find(folder: Path, depths: int = folders.MAX_DEPTH) -> list[Path]:
    """The nearest YAML files, or else .data files, or else files of class names.

    Files that agree count once in each folder.
    """
    kinds = (["*.[yY]*[lL]"], _names_classes), (["*.data"], _has_its_lists), (NAME_FILES, folders.has_text)
    for (patterns, is_one), depth in product(kinds, range(depths)):
        if files := [file for pattern in patterns for file in files_at(folder, depth, pattern) if is_one(file)]:
            unique: dict[tuple, Path] = {}
            for file in [file for file in files if file.stem in ("data", "dataset")] or files:
                unique.setdefault((file.parent, *folders.beginning(file).split()), file)
            return list(unique.values())
    return []


def find_near(place: Path) -> list[Path]:
    """The data files above a folder or a list of images, or else those in the training split's folder."""
    bases = [place.absolute(), *place.absolute().parents[:2]]
    splits = [base for base in bases[:2] if base.name.lower() in folders.SPLIT_WORDS]
    above = next(filter(None, (find(base, 1) for base in bases)), None)
    return above or [file for base in splits for name in ("train", "Train") for file in find(base.parent / name, 2)]


def _names_classes(file: Path) -> bool:
    """Whether a YAML file describes a data set, and not a model or a run."""
    keys = set(re.findall(r"""(?:^|[\r{,])[ \t]*["']?(\w+)["']?[ \t]*:""", folders.beginning(file).lower(), re.M))
    return is_data_file(file) and bool(keys & {"names", "nc"} and keys & set(folders.SPLIT_WORDS))
