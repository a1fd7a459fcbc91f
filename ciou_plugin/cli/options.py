"""The arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ciou_plugin.errors import UserError

if TYPE_CHECKING:
    from ciou_plugin.data.layout import DataSpec
    from ciou_plugin.hosts.protocol import Job, Swap

Config = Annotated[
    str, Argument(metavar="CONFIG", help="A config file, a shipped recipe, or a mmdet:: or detectron2:: name.")
]
Checkpoint = Annotated[Path, Argument(metavar="CHECKPOINT", help="The trained weights.")]
CfgOptions = Annotated[
    list[str] | None, Option("--cfg-options", metavar="KEY=VALUE ...", help="Change settings of the config.")
]
WorkDir = Annotated[
    Path | None, Option("--work-dir", metavar="DIR", help="Where to save.", show_default="a new folder in work_dirs")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Amp = Annotated[bool, Option("--amp", help="Train in mixed precision.")]

_DATA = "Data"
Data = Annotated[
    Path | None,
    Option("--data", metavar="DIR", help="A COCO, YOLO or Pascal VOC folder, or a data.yaml.", rich_help_panel=_DATA),
]
TrainAnnotations = Annotated[
    Path | None, Option("--train-annotations", metavar="FILE", help="The COCO file to train on.", rich_help_panel=_DATA)
]
TrainImages = Annotated[
    Path | None, Option("--train-images", metavar="DIR", help="The folder of its images.", rich_help_panel=_DATA)
]
ValAnnotations = Annotated[
    Path | None, Option("--val-annotations", metavar="FILE", help="The COCO file to score on.", rich_help_panel=_DATA)
]
ValImages = Annotated[
    Path | None, Option("--val-images", metavar="DIR", help="The folder of its images.", rich_help_panel=_DATA)
]


def data_spec(
    data: Path | None,
    train_annotations: Path | None = None,
    train_images: Path | None = None,
    val_annotations: Path | None = None,
    val_images: Path | None = None,
) -> DataSpec:
    from ciou_plugin.data.layout import DataSpec

    return DataSpec(data, train_annotations, train_images, val_annotations, val_images)


def make_job(
    config: str,
    cfg_options: Sequence[str] | None,
    swap: Swap | None = None,
    tta: bool = False,
    *,
    max_dets: int | None = None,
) -> Job:
    from ciou_plugin.hosts.discovery import resolve
    from ciou_plugin.hosts.protocol import Job, Swap

    for option in cfg_options or ():
        if "=" not in option:
            raise UserError(f"--cfg-options got '{option}': write each setting as KEY=VALUE.")
    return Job(resolve(config), tuple(cfg_options or ()), swap or Swap(), tta, max_dets)
