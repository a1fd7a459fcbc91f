"""`ciou adapt` and `ciou recipes`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import ciou_plugin as ciou
from ciou_plugin.cli import options, printing


def adapt(
    config: options.Config,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The config to write.")],
    loss: options.LossOption = None,
    loss_weight: options.LossWeight = None,
    nms_only: options.NmsOnly = False,
    reset_nms: Annotated[
        bool,
        Option(
            "--reset-nms", help="Replace its settings of our NMS by the recipes'.", rich_help_panel=options.LOSS_AND_NMS
        ),
    ] = False,
    merge_only: Annotated[
        bool,
        Option(
            "--merge-only",
            help="Keep the stock NMS's boxes and scores, and only place them better.",
            rich_help_panel=options.LOSS_AND_NMS,
        ),
    ] = False,
    cfg_options: options.CfgOptions = None,
    imports: options.Imports = None,
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a short config that puts our loss and NMS into a stock one."""
    with printing.working():
        own = ciou.load_config(config, cfg_options, imports)
        adapted = own.adapted(loss, loss_weight, nms_only, reset_nms, merge_only)
        adapted.save(output, force)
    changes = adapted.changes or ["Nothing to change: the config already has what was asked for."]
    if as_json:
        printing.print_json({"config": str(output), "changes": changes})
    else:
        printing.print_line("\n".join([*changes, f"Wrote {output}"]))


def recipes(as_json: options.Json = False) -> None:
    """List the shipped recipes. Any command takes their names in place of a config file."""
    from ciou_plugin.hosts.recipes import shipped

    rows = [{"name": recipe.name, "summary": recipe.summary, "path": str(recipe.path)} for recipe in shipped()]
    if as_json:
        printing.print_json({"recipes": rows})
    else:
        title = "Recipes (without its host, a name means MMDetection's if that is installed and has one)"
        printing.print_table(
            title, ["Name", "Detector"], [[row["name"], row["summary"]] for row in rows], text_columns=2
        )
