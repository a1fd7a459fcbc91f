"""`ciou data`: check, split and download data sets."""

from __future__ import annotations

import json
import os
import shlex
from dataclasses import asdict, replace
from enum import Enum
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from ciou_plugin.cli import options, printing

if TYPE_CHECKING:
    from ciou_plugin.data.check import Survey

COCO_ADDRESS = "http://images.cocodataset.org"
SHOWN = 20  # of a list of files or folders

app = Typer(help="Check, split and download data sets.", no_args_is_help=True)


class Part(str, Enum):
    all = "all"
    train = "train"
    val = "val"


@app.command()
def check(
    folder: Annotated[
        Path | None, Argument(metavar="DIR", help="A COCO, YOLO or Pascal VOC folder, or a data.yaml.")
    ] = None,
    train_annotations: options.TrainAnnotations = None,
    train_images: options.TrainImages = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    group_by: options.GroupBy = None,
    as_json: options.Json = False,
) -> None:
    """List a data set's faults and class counts. Ends with status 1 if a fault would stop a run."""
    from ciou_plugin.data.check import survey
    from ciou_plugin.data.layout import DataSpec

    spec = DataSpec(folder, train_annotations, train_images, val_annotations, val_images)
    with printing.working():
        report = survey(replace(spec, group_pattern=group_by))
    if as_json:
        printing.print_json({"ok": report.ok, **json.loads(json.dumps(asdict(report), default=str))})
    else:
        _print_counts(report)
        _print_faults(report)
    if not report.ok:
        raise Exit(1)


def _print_counts(report: Survey) -> None:
    if not report.splits:
        return
    rows = [
        [each.split, str(each.file), *(f"{n:,}" for n in (each.images, each.empty_images, each.objects, each.crowds))]
        for each in report.splits
    ]
    printing.print_table("Splits", ["Split", "File", "Images", "Empty", "Objects", "Crowds"], rows, text_columns=2)
    for each in report.splits:
        values = "; pixel values from {:g} to {:g}".format(*each.pixel_range) if each.pixel_range else ""
        printing.print_line(
            f"{each.split}: images in {_some(each.image_folders)}; labels in {_some(each.label_folders)}{values}"
        )
    names = dict.fromkeys(name for each in report.splits for name in each.classes)
    rows = [[name, *(f"{s.classes[name]:,}" if name in s.classes else "-" for s in report.splits)] for name in names]
    printing.print_table("Objects by class", ["Class", *(each.split for each in report.splits)], rows)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - SHOWN:,} more, which --json lists" * (len(names) > SHOWN)
    return ", ".join(name or "." for name in names[:SHOWN]) + more or "no file"


def _print_faults(report: Survey) -> None:
    for folder, files in groupby(sorted(report.unread_labels, key=os.path.split), os.path.dirname):
        names = _some([Path(file).name for file in files])
        printing.print_line(f"\nNote: These label files in {folder or '.'} are not used: {names}.")
    for sentence in report.unreadable:
        printing.print_line(f"\nFault: {sentence}")
    for fault in sorted(report.faults, key=lambda fault: not fault.fatal):
        printing.print_line(f"\n{'Fault' if fault.fatal else 'Note'}: {fault}")
        for example in fault.examples[1:]:
            printing.print_line(f"  {example}")
    for sentence in report.unused:
        printing.print_line(f"\nNote: {sentence} A run reads this file only if you name it.")
    for sentence in report.advice[-1:]:
        printing.print_line(f"\nNote: {sentence}")
    printing.print_line("\nNo fault in these files stops a run." if report.ok else "\nFix these faults before a run.")


@app.command()
def split(
    export: Annotated[Path, Argument(metavar="EXPORT", help="A folder with one split, or its annotation file.")],
    folder: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where to write train.json and val.json.")],
    val_fraction: Annotated[float, Option(help="The share of the images that is kept for validation.")] = 0.2,
    seed: Annotated[int, Option(min=0, help="Fixes the choice of images.")] = 0,
    images: Annotated[
        Path | None, Option("--images", "--train-images", metavar="DIR", help="The folder of the images.")
    ] = None,
    group_by: options.GroupBy = None,
) -> None:
    """Divide an export with one split into a training split and a validation split."""
    from ciou_plugin.data.splitting import split_dataset

    with printing.working():
        sizes = split_dataset(
            export, folder, images=images, val_fraction=val_fraction, seed=seed, group_pattern=group_by
        )
    for path, count in sizes.items():
        printing.print_line(f"{path}: {count:,} images")
    printing.print_line(f"Use it with --data {shlex.quote(str(folder))}. The images stay where they are.")


@app.command()
def download(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to put it.")] = Path("data/coco"),
    part: Annotated[Part, Option("--split", help="val is about 1 GB, and train 18 GB.")] = Part.all,
    mirror: Annotated[str, Option(metavar="URL", help="A server with COCO's zips/ and annotations/.")] = COCO_ADDRESS,
) -> None:
    """Get COCO 2017. Run it again to resume a broken download."""
    from ciou_plugin.data.download import download as fetch

    with printing.working():
        fetch(folder, ["val", "train"] if part is Part.all else [part.value], mirror)
    printing.print_line(f"COCO 2017 is in {folder}. Use it with --data {shlex.quote(str(folder))}.")
