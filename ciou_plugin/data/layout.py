"""Where a folder keeps its splits: COCO's own layout, and those of Roboflow, CVAT, Label Studio and FiftyOne."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ciou_plugin.errors import UserError
from ciou_plugin.progress import note

if TYPE_CHECKING:
    from ciou_plugin.data.records import Source

Split = Literal["train", "val"]

SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation", "minival", "eval", "dev"], "val")
# COCO's other tasks, and what detectors write. Label Studio's annotations are in "result.json".
OTHER_FILES = re.compile(r"^(\.|captions_|person_keypoints_|panoptic_|stuff_|image_info_)|results|predictions|metrics")
MAX_DEPTH = 3


@dataclass(frozen=True)
class DataSpec:
    """What the command line says about the data. A named file or folder comes before what `folder` holds."""

    folder: Path | None = None
    train_annotations: Path | None = None
    train_images: Path | None = None
    val_annotations: Path | None = None
    val_images: Path | None = None
    # A regular expression for the part of a file name that a group of images shares. It names no data.
    group_pattern: str | None = field(default=None, compare=False)


def find_split(spec: DataSpec, split: Split) -> Source:
    """The split's annotation file. Unless a flag names the folder of images, the reader finds it by their names."""
    from ciou_plugin.data.records import Source  # the command line imports this module, and NumPy would slow its help

    named, images = getattr(spec, f"{split}_annotations"), getattr(spec, f"{split}_images")
    if images is not None:
        images = _existing(images, spec.folder, f"--{split}-images", "folder")
    if named is not None:
        return Source(
            _existing(named, spec.folder, f"--{split}-annotations", "file"), images, False, spec.group_pattern
        )
    if spec.folder is None:
        raise UserError(f"No {split} split is named: pass --data DIR or --{split}-annotations FILE.")
    return Source(_choose(spec.folder, split), images, True, spec.group_pattern)


def _existing(path: Path, folder: Path | None, flag: str, kind: Literal["file", "folder"]) -> Path:
    """A relative path may start from the working folder or from --data."""
    for candidate in (path, (folder or Path()) / path):
        if candidate.is_file() if kind == "file" else candidate.is_dir():
            return candidate
    raise UserError(f"There is no {kind} {path}: check the path after {flag}.")


def _choose(folder: Path, split: Split) -> Path:
    files = annotation_files(folder)
    choices = files.get(split, [])
    if not choices and split == "val" and "train" in files and len(files.get("test", [])) == 1:
        choices = files["test"]
        note(f"{folder} has no validation split, so {choices[0]} is scored.")
    if len(choices) == 1:
        return choices[0]
    flag = f"--{split}-annotations"
    everything = [path for paths in files.values() for path in paths]
    names = ", ".join(str(path.relative_to(folder)) for path in (choices or everything)[:6])
    if choices:
        raise UserError(f"{folder} has several {split} splits ({names}): choose one with {flag} FILE.")
    if len(everything) == 1:
        raise UserError(
            f"{folder} has only one split ({names}), and a model must not be scored on its training images: divide it "
            f"with `ciou data split {shlex.quote(str(folder))} -o NEW_DIR`, or name the {split} split with {flag} FILE."
        )
    raise UserError(f"The names in {folder} ({names}) show no {split} split: name it with {flag} FILE.")


def annotation_files(folder: Path) -> dict[str, list[Path]]:
    """The files that may hold annotations, under "train", "val", "test" or, where names do not tell, "all".

    Of each kind, only those nearest the top count: deeper ones are copies, such as those of a work folder.
    """
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder: name the unpacked folder that holds the annotations and images.")
    otherwise = "val" if folder.resolve().name.lower() in ("val", "valid", "validation") else "all"
    found: dict[str, list[Path]] = {}
    for depth in range(MAX_DEPTH):
        level: dict[str, list[Path]] = {}
        for path in sorted(folder.glob("*/" * depth + "*.[jJ][sS][oO][nN]")):
            parts = path.relative_to(folder).parts
            if not OTHER_FILES.search(parts[-1].lower()) and not any(p.startswith((".", "__")) for p in parts[:-1]):
                level.setdefault(_split_of(parts) or otherwise, []).append(path)
        found = level | found
        if "train" in found and "val" in found:
            break
    if not found:
        raise UserError(
            f"{folder} holds no annotation file: export the data set there as COCO JSON, "
            "or name the files with --train-annotations and --val-annotations."
        )
    return found


def _split_of(parts: tuple[str, ...]) -> str | None:
    for part in reversed(parts):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", part)
        splits = {SPLIT_WORDS[word.lower()] for word in words if word.lower() in SPLIT_WORDS}
        if splits:
            return splits.pop() if len(splits) == 1 else "all"
    return None


def image_folders(annotations: Path) -> list[Path]:
    """Where the images of an annotation file may be, the most specific first."""
    here = annotations.absolute().parent
    subset = re.sub(r"^(instances?|annotations?)_|[_.](annotations?|coco)$", "", annotations.stem)
    split, folders = _split_of((annotations.stem,)), []
    for base in (here, here.parent):
        folders += [base / subset, base / subset / "images", base / "images" / subset, base / "images" / here.name]
        folders += [base / name for name in ("images", "data", "JPEGImages", "imgs", "img", "")]
        alike = [path for path in base.glob("*/") if split and _split_of((path.name,)) == split and path.is_dir()]
        folders += alike if len(alike) == 1 else []
    return [folder for folder in folders if folder.is_dir()]
