"""The arguments and options that several commands share."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from ciou_plugin.errors import UserError
from ciou_plugin.ops.loss_table import LOSSES

if TYPE_CHECKING:
    from ciou_plugin.data.layout import DataSpec
    from ciou_plugin.hosts.protocol import Job
    from ciou_plugin.hosts.swap import Swap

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
Seeds = Annotated[int, Option("--seeds", help="How many paired seeds.")]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, help="Runs at a time.", show_default="one for each GPU, or core")
]

LOSS_AND_NMS = "Loss and NMS"
LossOption = Annotated[
    str | None,
    Option(
        "--loss",
        metavar="LOSS",
        help=f"The box loss: {', '.join(LOSSES)}, or a registered class. giou is the baseline.",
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


def _use_device(device: str | None) -> str | None:
    """As the option is parsed, which is before any host looks for a GPU."""
    if device is not None:
        from ciou_plugin.engine.devices import use_device

        use_device(device)
    return device


_DEVICES = "Devices"
Device = Annotated[
    str | None,
    Option(
        "--device",
        metavar="cpu|cuda|cuda:N",
        help="Where to run.",
        show_default="a GPU, if there is one",
        callback=_use_device,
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
GroupBy = Annotated[
    str | None,
    Option(
        "--group-by",
        metavar="PATTERN",
        help="A regular expression for the part of a file name that frames of one video, or tiles of one slide, share.",
    ),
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


def make_swap(loss: str | None, loss_weight: float | None, nms_only: bool, adapt: bool = False) -> Swap:
    from ciou_plugin.hosts.swap import Swap

    if nms_only and (loss is not None or loss_weight is not None):
        raise UserError("--nms-only leaves the loss alone: drop it, or drop --loss and --loss-weight.")
    return Swap(nms="ours") if nms_only else Swap(loss, loss_weight, adapt=adapt)


def nms_swap(ours: bool, stock: bool) -> Swap:
    from ciou_plugin.hosts.swap import Swap

    if ours and stock:
        raise UserError("--adapt asks for our NMS and --stock-nms for the host's: drop one.")
    return Swap(nms="ours" if ours else "stock" if stock else None)


def is_exported(context: Context, model: str) -> bool:
    """Whether CONFIG is an ONNX file. The arguments that only a config can follow are then refused."""
    if not model.lower().endswith(".onnx"):
        return False
    for_configs = {"checkpoint", "cfg_options", "adapt", "stock_nms", "tta", "launcher"}
    given = {name for name in for_configs if context.params.get(name)}
    given |= {name for name, usual in (("gpus", 1), ("device", "cpu")) if context.params.get(name) not in (None, usual)}
    for parameter in context.command.params:
        if parameter.name in given:
            name = "CHECKPOINT" if parameter.name == "checkpoint" else parameter.opts[0]
            raise UserError(f"{name} has no effect on {model}, which runs as it was exported, on the CPU: drop it.")
    return True


def make_job(
    config: str,
    cfg_options: Sequence[str] | None,
    swap: Swap | None = None,
    tta: bool = False,
    *,
    max_dets: int | None = None,
    weights: str | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
) -> Job:
    from ciou_plugin.engine.weights import find_weights
    from ciou_plugin.hosts.discovery import resolve
    from ciou_plugin.hosts.protocol import Job
    from ciou_plugin.hosts.swap import Swap

    for option in cfg_options or ():
        if "=" not in option:
            raise UserError(f"--cfg-options got '{option}': write each setting as KEY=VALUE.")
    config = resolve(config)
    start = None if weights is None else find_weights(config, weights).absolute()
    return Job(config, tuple(cfg_options or ()), swap or Swap(), tta, max_dets, start, epochs, batch_size)
