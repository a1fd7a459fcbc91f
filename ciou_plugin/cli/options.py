"""The options of the commands, each under its keyword in the Python API."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Literal

from typer import Option

from ciou_plugin.cli.printing import Output, working
from ciou_plugin.engine.processes import find_launch
from ciou_plugin.ops.loss_table import LOSSES


class _Options:
    """Typer makes each flag from its keyword, unless one is given."""

    as_json: bool = Option(False, "--json", help="Print one JSON object, and nothing else, on standard output.")
    local_rank: int = Option(0, "--local-rank", "--local_rank", hidden=True)  # torch's launcher also sets LOCAL_RANK
    cfg_options: list[str] | None = Option(None, metavar="KEY=VALUE ...", help="Change settings of the config.")
    imports: list[str] | None = Option(
        None, "--import", metavar="FILE|MODULE", help="Import your code first, such as a loss."
    )
    work_dir: Path | None = Option(None, metavar="DIR", help="Where to save. By default, in work_dirs.")
    force: bool = Option(False, "--force", help="Replace the file if it exists.")
    amp: bool = Option(False, "--amp", help="Train in mixed precision.")
    seed: int | None = Option(None, min=0, max=2**31 - 1, show_default="the config's, or 0")
    save_best: bool = Option(False, "--save-best", help="Also keep the checkpoint with the highest box AP.")
    tensorboard: bool = Option(False, "--tensorboard", help="Log the losses, the learning rate and AP.")
    auto_scale_lr: bool = Option(False, "--auto-scale-lr", help="Scale MMDetection's rate to the batch size.")

    max_dets: int | None = Option(
        None, metavar="N", help="The cap on an image's detections. By default it suits the data."
    )
    score_thr: float | None = Option(
        None, metavar="SCORE", help="The score of the operating point.", show_default="that of the best F1"
    )
    show_dir: Path | None = Option(None, metavar="DIR", help="Draw each image's detections into this folder.")
    tta: bool = Option(False, "--tta", help="Use test-time augmentation.")
    counts: Path | None = Option(None, metavar="FILE", help="Save each image's counts by class, as .csv.")
    yolo: Path | None = Option(None, metavar="DIR", help="Save the boxes as YOLO labels.")
    captions: bool = Option(True, help="Write each box's class and score.")
    batch: int | None = Option(None, metavar="N", help="With --size, the images in one call.")
    tile: int | None = Option(None, metavar="SIZE", help="Slice large images into tiles of this side.")
    plots: bool = Option(False, "--plots", help="Draw precision-recall curves and a confusion matrix.")
    adapt: bool = Option(False, "--adapt", "--nms-only", help="Put in our NMS first.")
    stock_nms: bool = Option(False, "--stock-nms", help="Use the host's NMS in place of ours.")

    loss: str | None = Option(
        None, help=f"The box loss: {', '.join(LOSSES)}, or one that you registered. Settings go in brackets."
    )
    loss_weight: float | None = Option(None, help="Its weight.", show_default="the config's, or a published one")
    nms_only: bool = Option(False, "--nms-only", help="Put in our NMS, and leave training alone.")

    weights: str | None = Option(None, metavar="CHECKPOINT", help="Start from this file or web address, or zoo.")
    epochs: int | None = Option(None, metavar="N", help="Rescale the whole schedule to this many epochs.")
    batch_size: int | None = Option(
        None, metavar="N", help="Images in a step, on all GPUs together. The learning rate follows."
    )

    device: str | None = Option(None, metavar="cpu|cuda|cuda:N", help="By default a GPU, if there is one.")
    gpus: int = Option(1, "--gpus", "--num-gpus", min=1, help="Start this many processes here, one a GPU.")
    launcher: Literal["none", "pytorch", "slurm", "mpi"] | None = Option(None, help="Insist on this launcher.")

    data: Path | None = Option(None, metavar="DIR", help="A COCO, YOLO or Pascal VOC folder, or a data.yaml.")
    train_annotations: Path | None = Option(None, metavar="FILE", help="The annotations to train on.")
    train_images: Path | None = Option(None, metavar="DIR", help="The folder of their images.")
    val_annotations: Path | None = Option(None, metavar="FILE", help="The annotations to score on.")
    val_images: Path | None = Option(None, metavar="DIR", help="The folder of their images.")
    split: str = Option("val", metavar="val|test|train", help="The split to score.")
    pixel_range: tuple[float, float] | None = Option(
        None,
        metavar="LOW HIGH",
        help="The values for black and white in images of over 8 bits.",
        show_default="a trained model's, or found from the images",
    )
    group_by: str | None = Option(
        None,
        metavar="PATTERN",
        help="A regular expression for the part of a file name that frames of one video, or tiles of one slide, share.",
    )

    seeds: int | None = Option(None, help="How many paired seeds.", show_default="3")
    precision: float | None = Option(None, metavar="AP", help="Add seeds until each interval is within ± this.")
    max_seeds: int | None = Option(None, help="The most seeds for --precision.", show_default="50")
    first_seed: int | None = Option(None, help="Start here, to confirm on new seeds.", show_default="0")
    also: list[str] | None = Option(
        None,
        metavar="LOSS",
        help=f"Add one of {', '.join(LOSSES)}, a loss of yours, or original for the config's. "
        "Settings go in brackets. Repeat it, or use commas.",
    )
    jobs: int | None = Option(None, "--jobs", "-j", help="Runs at a time: by default one a GPU, or core.")
    threads: int | None = Option(None, help="CPU threads for each run, which change its result.", show_default="1")

    baseline: list[str] | None = Option(
        None,
        metavar="[NAME=]RUN",
        help="A work folder or COCO results file. Repeat it, or quote a pattern, for several seeds.",
    )
    candidate: list[str] | None = Option(
        None, metavar="[NAME=]RUN", help="Runs to set against them. Each NAME is a row."
    )
    whole_split: bool = Option(
        False,
        "--whole-split",
        help="Give a verdict although a file has no detection on many images: it was made on all of them.",
    )
    box_format: str | None = Option(
        None, metavar="xywh|xyxy|cxcywh", help="How a results file writes a box. Add n for fractions: xyxyn."
    )
    image_ids: str | None = Option(
        None, metavar="ids|names", help="Whether its image ids are the annotations', or the files' names."
    )
    category_ids: str | None = Option(
        None,
        metavar="ids|from-0|from-1|coco|names",
        help="Whether its classes go by the annotations' ids, by position, by COCO's 91 ids, or by name.",
    )


def _panel(title: str, *names: str) -> tuple[str, ...]:
    """Options that go together. The help shows them under this title."""
    for name in names:
        getattr(_Options, name).rich_help_panel = title
    return names


DATA_FILES = ("train_annotations", "train_images", "val_annotations", "val_images")
DATA = _panel("Data", "data", *DATA_FILES, "pixel_range")
VAL_DATA = _panel("Data", "data", "val_annotations", "val_images", "split", "pixel_range")
CONVENTIONS = ("box_format", "image_ids", "category_ids")
FINISHED_RUNS = _panel("Finished runs", "baseline", "candidate", "whole_split", *CONVENTIONS)
SWAPS = _panel("Loss and NMS", "loss", "loss_weight", "nms_only")
FINE_TUNING = _panel("Fine-tuning", "weights", "epochs", "batch_size")
DEVICES = _panel("Devices", "device", "gpus", "launcher", "local_rank")


def takes(*names: str) -> Callable[[Callable[..., Output]], Any]:
    """Make a function a command with `--json` and these options, which it gets as its `**keywords`."""

    def decorate(function: Callable[..., Output]) -> Any:
        @wraps(function)
        def command(as_json: bool, local_rank: int = 0, **keywords: Any) -> None:
            with working():
                output = function(**keywords)
            if "launcher" not in names or find_launch().rank == 0:  # where processes share a run, one reports
                output.show(as_json)
            if output.failure:
                raise output.failure

        *own, rest = inspect.signature(function).parameters.values()
        added = [
            rest.replace(name=name, kind=rest.KEYWORD_ONLY, default=getattr(_Options, name), annotation=kind)
            for name, kind in _Options.__annotations__.items()
            if name in (*names, "as_json")
        ]
        vars(command)["__signature__"] = inspect.Signature([*own, *added])
        return command

    return decorate
