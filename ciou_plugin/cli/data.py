"""`ciou data`: check, split and download data sets."""

import os
import shlex
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from typer import Argument, Exit, Option, Typer

from ciou_plugin.cli.options import DATA_FILES, takes
from ciou_plugin.cli.printing import Output, Text
from ciou_plugin.reporting.tables import Table

if TYPE_CHECKING:
    from ciou_plugin.data.check import Survey

COCO_ADDRESS = "http://images.cocodataset.org"
SHOWN = 20  # of a list of files or folders

app = Typer(help="Check, split and download data sets.", no_args_is_help=True)


@app.command()
@takes("group_by", *DATA_FILES)
def check(
    folder: Path | None = Argument(None, metavar="DIR", help="A COCO, YOLO or Pascal VOC folder, or a data.yaml."),
    **keywords: Any,
) -> Output:
    """List a data set's faults and class counts. Ends with status 1 if a fault would stop a run."""
    from msgspec import to_builtins

    from ciou_plugin.data.check import survey
    from ciou_plugin.engine.data import data_spec

    report = survey(data_spec(folder, **keywords))
    found = to_builtins(report, enc_hook=lambda each: str(each) if isinstance(each, Path) else vars(each))
    return Output({"ok": report.ok, **found}, [*_counts(report), *_faults(report)], None if report.ok else Exit(1))


def _counts(report: "Survey") -> Text:
    if not report.splits:
        return
    rows = [
        [each.split, str(each.file), *(f"{n:,}" for n in (each.images, each.empty_images, each.objects, each.crowds))]
        for each in report.splits
    ]
    yield Table("Splits", ["Split", "File", "Images", "Empty", "Objects", "Crowds"], rows)
    for each in report.splits:
        values = "; pixel values from {:g} to {:g}".format(*each.pixel_range) if each.pixel_range else ""
        yield f"{each.split}: images in {_some(each.image_folders)}; labels in {_some(each.label_folders)}{values}"
    names = dict.fromkeys(name for each in report.splits for name in each.classes)
    rows = [[name, *(f"{s.classes[name]:,}" if name in s.classes else "-" for s in report.splits)] for name in names]
    yield Table("Objects by class", ["Class", *(each.split for each in report.splits)], rows)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - SHOWN:,} more, which --json lists" * (len(names) > SHOWN)
    return ", ".join(name or "." for name in names[:SHOWN]) + more or "no file"


def _faults(report: "Survey") -> Text:
    for folder, files in groupby(sorted(report.unread_labels, key=os.path.split), os.path.dirname):
        names = _some([Path(file).name for file in files])
        yield f"\nNote: These label files in {folder or '.'} are not used: {names}."
    for sentence in report.unreadable:
        yield f"\nFault: {sentence}"
    for fault in sorted(report.faults, key=lambda fault: not fault.fatal):
        yield "\n  ".join([f"\n{'Fault' if fault.fatal else 'Note'}: {fault}", *fault.examples[1:]])
    for sentence in report.unused:
        yield f"\nNote: {sentence} A run reads this file only if you name it."
    for sentence in report.advice[-1:]:
        yield f"\nNote: {sentence}"
    yield "\nNo fault in these files stops a run." if report.ok else "\nFix these faults before a run."


@app.command()
@takes("group_by")
def split(
    export: Path = Argument(metavar="EXPORT", help="A folder with one split, or its annotation file."),
    folder: Path = Option(..., "-o", "--output", metavar="DIR", help="Where to write train.json and val.json."),
    val_fraction: float = Option(0.2, help="The share of the images that is kept for validation."),
    seed: int = Option(0, min=0, help="Fixes the choice of images."),
    images: Path | None = Option(None, "--images", "--train-images", metavar="DIR", help="Its folder of images."),
    **keywords: Any,
) -> Output:
    """Divide an export with one split into a training split and a validation split."""
    from ciou_plugin.data.splitting import split_dataset

    sizes = split_dataset(
        export, folder, images=images, val_fraction=val_fraction, seed=seed, group_pattern=keywords["group_by"]
    )
    lines = [f"{path}: {count:,} images" for path, count in sizes.items()]
    lines.append(f"Use it with --data {shlex.quote(str(folder))}. The images stay where they are.")
    return Output({str(path): count for path, count in sizes.items()}, lines)


@app.command()
def download(
    folder: Path = Argument(Path("data/coco"), metavar="DIR", help="Where to put it."),
    part: Literal["all", "train", "val"] = Option("all", "--split", help="val is about 1 GB, and train 18 GB."),
    mirror: str = Option(COCO_ADDRESS, metavar="URL", help="A server with COCO's zips/ and annotations/."),
) -> None:
    """Get COCO 2017. Run it again to resume a broken download."""
    from ciou_plugin.data.download import download as fetch

    fetch(folder, ["val", "train"] if part == "all" else [part], mirror)
    print(f"COCO 2017 is in {folder}. Use it with --data {shlex.quote(str(folder))}.")
