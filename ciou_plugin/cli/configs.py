"""`ciou adapt` and `ciou recipes`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from ciou_plugin.cli import options, output


def adapt(
    config: options.Config,
    destination: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The config to write.")],
    loss: options.LossOption = None,
    loss_weight: options.LossWeight = None,
    nms_only: options.NmsOnly = False,
    reset_nms: Annotated[
        bool,
        Option(
            "--reset-nms", help="Replace its settings of our NMS by the recipes'.", rich_help_panel=options.LOSS_AND_NMS
        ),
    ] = False,
    cfg_options: options.CfgOptions = None,
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a short config that puts our loss and NMS into a stock one."""
    from ciou_plugin.engine.adapt import write_config
    from ciou_plugin.ops.options import RECIPE_NMS

    swap = options.make_swap(loss, loss_weight, nms_only, adapt=True)
    job = options.make_job(config, cfg_options, replace(swap, nms=RECIPE_NMS) if reset_nms else swap)
    with output.working():
        changes = write_config(job, destination, force)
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
