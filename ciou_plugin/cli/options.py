"""The arguments and options that several commands share."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from ciou_plugin.ops.loss_table import LOSSES

Config = Annotated[
    str, Argument(metavar="CONFIG", help="A config file, a shipped recipe, or a mmdet:: or detectron2:: name.")
]
Model = Annotated[
    str,
    Argument(metavar="CONFIG", help="A config file, a shipped recipe, a model-zoo name, or an exported MODEL.onnx."),
]
CHECKPOINT_HELP = "The trained weights: a file, a web address, or zoo for those of the host's model zoo."
Checkpoint = Annotated[str, Argument(metavar="CHECKPOINT", help=CHECKPOINT_HELP)]
CfgOptions = Annotated[
    list[str] | None, Option("--cfg-options", metavar="KEY=VALUE ...", help="Change settings of the config.")
]
Imports = Annotated[
    list[str] | None, Option("--import", metavar="FILE|MODULE", help="Import your code first, such as a loss.")
]
WorkDir = Annotated[
    Path | None, Option("--work-dir", metavar="DIR", help="Where to save.", show_default="a new folder in work_dirs")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Amp = Annotated[bool, Option("--amp", help="Train in mixed precision.")]

MaxDets = Annotated[
    int | None,
    Option(
        "--max-dets",
        metavar="N",
        min=1,
        help="The cap on an image's detections. COCO's is 100.",
        show_default="100, or more for dense data",
    ),
]
ScoreThreshold = Annotated[
    float | None,
    Option(
        "--score-thr", metavar="SCORE", help="The score of the operating point.", show_default="that of the best F1"
    ),
]
Seeds = Annotated[int | None, Option("--seeds", help="How many paired seeds.", show_default="3")]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, help="Runs at a time.", show_default="one for each GPU, or core")
]

LOSS_AND_NMS = "Loss and NMS"
LossOption = Annotated[
    str | None,
    Option(
        "--loss",
        metavar="LOSS",
        help=f"The box loss: {', '.join(LOSSES)}, or one that you registered. Settings go in brackets.",
        rich_help_panel=LOSS_AND_NMS,
    ),
]
LossWeight = Annotated[
    float | None,
    Option(
        "--loss-weight",
        help="Its weight.",
        show_default="the config's, or a published one",
        rich_help_panel=LOSS_AND_NMS,
    ),
]
NmsOnly = Annotated[
    bool, Option("--nms-only", help="Put in our NMS, and leave training alone.", rich_help_panel=LOSS_AND_NMS)
]

_FINE_TUNING = "Fine-tuning"
Weights = Annotated[
    str | None,
    Option(
        "--weights",
        metavar="CHECKPOINT",
        help="Start from this file or web address, or from the model zoo's: zoo.",
        rich_help_panel=_FINE_TUNING,
    ),
]
Epochs = Annotated[
    int | None,
    Option(
        "--epochs",
        metavar="N",
        min=1,
        help="Rescale the whole schedule to this many passes over the images.",
        rich_help_panel=_FINE_TUNING,
    ),
]
BatchSize = Annotated[
    int | None,
    Option(
        "--batch-size",
        metavar="N",
        min=1,
        help="Images in a step, on all GPUs together. The learning rate follows.",
        rich_help_panel=_FINE_TUNING,
    ),
]

_NMS = "NMS"
OurNms = Annotated[bool, Option("--adapt", "--nms-only", help="Put in our NMS first.", rich_help_panel=_NMS)]
StockNms = Annotated[bool, Option("--stock-nms", help="Use the host's NMS in place of ours.", rich_help_panel=_NMS)]


class Launcher(str, enum.Enum):
    none = "none"
    pytorch = "pytorch"
    slurm = "slurm"
    mpi = "mpi"


_DEVICES = "Devices"
Device = Annotated[
    str | None,
    Option(
        "--device",
        metavar="cpu|cuda|cuda:N",
        help="Where to run.",
        show_default="a GPU, if there is one",
        rich_help_panel=_DEVICES,
    ),
]
Gpus = Annotated[
    int,
    Option("--gpus", "--num-gpus", min=1, help="Start this many processes here, one a GPU.", rich_help_panel=_DEVICES),
]
LauncherOption = Annotated[
    Launcher | None,
    Option("--launcher", help="Insist on this launcher.", show_default="detected", rich_help_panel=_DEVICES),
]
LocalRank = Annotated[int, Option("--local-rank", "--local_rank", hidden=True)]  # torch's launcher sets LOCAL_RANK too

_DATA = "Data"
Data = Annotated[
    Path | None,
    Option("--data", metavar="DIR", help="A COCO, YOLO or Pascal VOC folder, or a data.yaml.", rich_help_panel=_DATA),
]
TrainAnnotations = Annotated[
    Path | None,
    Option("--train-annotations", metavar="FILE", help="The annotations to train on.", rich_help_panel=_DATA),
]
TrainImages = Annotated[
    Path | None, Option("--train-images", metavar="DIR", help="The folder of its images.", rich_help_panel=_DATA)
]
ValAnnotations = Annotated[
    Path | None, Option("--val-annotations", metavar="FILE", help="The annotations to score on.", rich_help_panel=_DATA)
]
ValImages = Annotated[
    Path | None, Option("--val-images", metavar="DIR", help="The folder of its images.", rich_help_panel=_DATA)
]
Split = Annotated[
    str | None, Option("--split", metavar="val|test|train", help="The split to score.", rich_help_panel=_DATA)
]
Tile = Annotated[int | None, Option(metavar="SIZE", min=32, help="Slice large images into tiles of this many pixels.")]
Plots = Annotated[bool, Option("--plots", help="Draw precision-recall curves and a confusion matrix.")]
PixelRange = Annotated[
    tuple[float, float] | None,
    Option(
        metavar="LOW HIGH",
        help="The values for black and white in images of over 8 bits.",
        show_default="a trained model's, or found from the images",
        rich_help_panel=_DATA,
    ),
]
BoxFormat = Annotated[
    str | None,
    Option(metavar="xywh|xyxy|cxcywh", help="How a results file writes a box. Add n for fractions, as in xyxyn."),
]
ImageIds = Annotated[
    str | None, Option(metavar="ids|names", help="Whether its image ids are the annotations', or the files' names.")
]
CategoryIds = Annotated[
    str | None,
    Option(
        metavar="ids|from-0|from-1|coco|names",
        help="Whether its classes go by the annotations' ids, by position, by COCO's 91 ids, or by their names.",
    ),
]
GroupBy = Annotated[
    str | None,
    Option(
        "--group-by",
        metavar="PATTERN",
        help="A regular expression for the part of a file name that frames of one video, or tiles of one slide, share.",
    ),
]


def keywords(context: Context, *others: str) -> dict[str, Any]:
    """A command's parameters, but for the `others`, as keywords of the function that it calls."""
    return {name: value for name, value in context.params.items() if name not in ("as_json", "local_rank", *others)}
