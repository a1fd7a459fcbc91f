"""Which annotations in a folder are which split, whatever their format."""

import shlex
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.data.formats import FORMATS, yolo
from ciou_plugin.data.formats.folders import Splits, has_text, label_folders, split_of
from ciou_plugin.data.formats.yolo_files import file_and_split, is_data_file, read_data_file
from ciou_plugin.data.records import PixelRange, Source
from ciou_plugin.errors import UserError
from ciou_plugin.progress import note

NEEDED = {"train", "val"}  # by a run


class DataSpec(NamedTuple):
    """What the command line says about the data. A named file or folder comes before what `folder` holds."""

    folder: Path | None = None  # or a YOLO data.yaml
    train_annotations: Path | None = None
    train_images: Path | None = None
    val_annotations: Path | None = None
    val_images: Path | None = None
    # A regular expression for the part of a file name that a group of images shares. It names no data.
    group_pattern: str | None = None
    pixel_range: PixelRange | None = None  # of deep images, for training
    max_dets: int | None = None  # the cap for scoring, in place of one that follows the data

    @property
    def names_val(self) -> bool:
        return bool(self.folder or self.val_annotations)

    def source(self, annotations: Path, images: Path | None = None, guessed: bool = False) -> Source:
        return Source(annotations, images, guessed, self.group_pattern, self.max_dets)


def find_split(spec: DataSpec, split: str) -> Source:
    """The annotations of "train", "val" or "test". The `val_` fields name whichever of the last two is scored."""
    if split not in ("train", "val", "test"):
        raise UserError(f"There is no split {split!r}: choose train, val or test.")
    role = "train" if split == "train" else "val"
    named, images = getattr(spec, f"{role}_annotations"), getattr(spec, f"{role}_images")
    if images and not (images := _near(images, spec.folder)).is_dir():
        raise UserError(f"There is no folder {images}: check the path after `{role}_images`.")
    if named:
        if not file_and_split(named := _near(named, spec.folder))[0].exists():
            raise UserError(f"There is no file {named}: check the path after `{role}_annotations`.")
        return spec.source(find_ground_truth(named, split), images)
    if spec.folder is None:
        raise UserError(f"No {split} split is named: pass `data` or `{role}_annotations`.")
    return spec.source(_choose(spec.folder, split), images, guessed=True)


def find_ground_truth(path: Path, split: str) -> Path:
    """A file as it is. Of a folder or a data.yaml, that split, or else the only one."""
    if holds_splits(path):
        return _choose(path, split, or_only=True)
    if split == "test" and split_of(path.parts[-2:]) != "test":
        raise UserError(f"{path} is one split, not named test: leave out `split`, or name the whole folder.")
    return path


def _near(path: Path, folder: Path | None) -> Path:
    """A relative path may start from the working folder or from `data`."""
    return next((each for each in (path, (folder or Path()) / path) if file_and_split(each)[0].exists()), path)


def holds_splits(path: Path) -> bool:
    """Whether it may hold several: a folder, or a data.yaml."""
    return path.is_dir() or (path.is_file() and is_data_file(path))


def _choose(folder: Path, split: str, or_only: bool = False) -> Path:
    """With `or_only`, a folder's only split may stand for the training or the validation split."""
    files = annotation_files(folder)
    choices = files.get(split, [])
    if not choices and split == "val" and "train" in files and len(files.get("test", [])) == 1:
        choices = files["test"]
        note(f"{folder} has no validation split, so {choices[0]} is scored.")
    if len(choices) == 1:
        return choices[0]
    flag = "`train_annotations`" if split == "train" else "`val_annotations`"
    everything = [path for paths in files.values() for path in paths]
    names = ", ".join(name_within(path, folder) for path in (choices or everything)[:6])
    if choices:
        raise UserError(f"{folder} has several {split} splits ({names}): choose one with {flag}.")
    if len(everything) == 1 and split != "test":
        if or_only:
            return everything[0]
        raise UserError(
            f"{folder} has only one split ({names}), and a model must not be scored on its training images: divide it "
            f"with `ciou data split {shlex.quote(str(folder))} -o NEW_DIR`, or name the {split} split with {flag}."
        )
    raise UserError(f"The names in {folder} ({names}) show no {split} split: name it with {flag}.")


def name_within(path: Path, folder: Path) -> str:
    return str(path.relative_to(folder)) if folder in path.parents else path.name or str(path)


def annotation_files(folder: Path) -> Splits:
    """The splits in a folder, in the first format that has the most of those that a run needs."""
    if not holds_splits(folder):
        raise UserError(f"{folder} is not a folder: name the unpacked data set's folder, or a data.yaml.")
    best: Splits = {}
    for each in FORMATS if folder.is_dir() else [yolo]:
        found = each.find_splits(folder)
        if not best or len(found.keys() & NEEDED) > len(best.keys() & NEEDED):
            best = found
        if best.keys() >= NEEDED:
            break
    if not best:
        for file in folder.glob("data*.y*ml"):
            if not has_text(file):
                read_data_file(file)  # which says that it is empty
        if label_folders(folder, ".txt", yolo.CONTENTS):
            raise UserError(f"{folder} holds YOLO labels, but {yolo.NO_NAMES}")
        raise UserError(
            f"{folder} holds no COCO JSON, YOLO labels or Pascal VOC files, at most two folders down: export the data "
            "set there in one of these formats (LabelMe needs labelme2coco), or name the folder that holds it."
        )
    if list(best) == ["all"] and folder.resolve().name.lower() in ("val", "valid", "validation"):
        return {"val": best["all"]}
    return best
