"""`ciou adapt` and `ciou recipes`, and the options that swap a config's loss and NMS."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ciou_plugin.cli import options, output
from ciou_plugin.errors import UserError

if TYPE_CHECKING:
    from ciou_plugin.hosts.protocol import Swap


class Loss(str, enum.Enum):
    ciou = "ciou"
    ciou_ungated = "ciou-ungated"
    diou = "diou"
    giou = "giou"
    iou = "iou"


PANEL = "Loss and NMS"
LossOption = Annotated[
    Loss | None,
    Option("--loss", help="The box loss; giou is the baseline.", show_default="ciou", rich_help_panel=PANEL),
]
LossWeight = Annotated[
    float | None,
    Option("--loss-weight", help="Its weight.", show_default="the config's, or a published one", rich_help_panel=PANEL),
]
NmsOnly = Annotated[bool, Option("--nms-only", help="Put in our NMS, and leave training alone.", rich_help_panel=PANEL)]


def make_swap(loss: Loss | None, loss_weight: float | None, nms_only: bool) -> Swap:
    from ciou_plugin.hosts.protocol import Swap
    from ciou_plugin.ops.options import RECIPE_NMS

    if nms_only and (loss is not None or loss_weight is not None):
        raise UserError("--nms-only leaves the loss alone: drop it, or drop --loss and --loss-weight.")
    if loss_weight is not None and not 0 < loss_weight < float("inf"):
        raise UserError(f"--loss-weight is {loss_weight}: give a number above 0.")
    return Swap(None if nms_only else (loss or Loss.ciou).value, loss_weight, RECIPE_NMS)


def adapt(
    config: options.Config,
    destination: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The config to write.")],
    loss: LossOption = None,
    loss_weight: LossWeight = None,
    nms_only: NmsOnly = False,
    cfg_options: options.CfgOptions = None,
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a short config that puts our loss and NMS into a stock one."""
    from ciou_plugin.hosts.discovery import open_host

    job = options.make_job(config, cfg_options, make_swap(loss, loss_weight, nms_only))
    if destination.resolve() == Path(job.config).resolve():
        raise UserError(f"The new config builds on {config}, so it cannot replace it: give -o another name.")
    if destination.exists() and not force:
        raise UserError(f"{destination} exists: give -o another name, or add --force to replace it.")
    with output.working():
        changes = open_host(job.config).adapt(job, destination, strict=True)
    if as_json:
        output.print_json({"config": str(destination), "changes": changes})
    else:
        output.print_line("\n".join([*changes, f"Wrote {destination}"]))


def recipes(as_json: options.Json = False) -> None:
    """List the shipped recipes. Any command takes their names in place of a config file."""
    from ciou_plugin.hosts.recipes import shipped

    rows = [{"name": recipe.name, "summary": recipe.summary, "path": str(recipe.path)} for recipe in shipped()]
    if as_json:
        output.print_json({"recipes": rows})
    else:
        title = "Recipes (without its host, a name means MMDetection's if that is installed and has one)"
        output.print_table(title, ["Name", "Detector"], [[row["name"], row["summary"]] for row in rows], text_columns=2)
