"""`ciou adapt` and `ciou recipes`."""

from pathlib import Path
from typing import Any

from typer import Option

import ciou_plugin as ciou
from ciou_plugin.cli.options import CONFIG, JSON, SETTINGS, SWAPS, takes
from ciou_plugin.cli.printing import print_json, print_line, print_table, working


@takes("force", *SETTINGS, *SWAPS)
def adapt(
    config: str = CONFIG,
    output: Path = Option(..., "--output", "-o", metavar="FILE", help="The config to write."),
    reset_nms: bool = Option(False, "--reset-nms", help="Replace its settings of our NMS by the recipes'."),
    merge_only: bool = Option(
        False, "--merge-only", help="Keep the stock NMS's boxes and scores, and only place them better."
    ),
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """Write a short config that puts our loss and NMS into a stock one."""
    with working():
        own = ciou.load_config(config, keywords["cfg_options"], keywords["imports"])
        adapted = own.adapted(keywords["loss"], keywords["loss_weight"], keywords["nms_only"], reset_nms, merge_only)
        adapted.save(output, keywords["force"])
    changes = adapted.changes or ["Nothing to change: the config already has what was asked for."]
    if as_json:
        print_json({"config": str(output), "changes": changes})
    else:
        print_line("\n".join([*changes, f"Wrote {output}"]))


def recipes(as_json: bool = JSON) -> None:
    """List the shipped recipes. Any command takes their names in place of a config file."""
    from ciou_plugin.hosts.recipes import shipped

    rows = [{"name": recipe.name, "summary": recipe.summary, "path": str(recipe.path)} for recipe in shipped()]
    if as_json:
        print_json({"recipes": rows})
    else:
        title = "Recipes (without its host, a name means MMDetection's if that is installed and has one)"
        print_table(title, ["Name", "Detector"], [[row["name"], row["summary"]] for row in rows], text_columns=2)
