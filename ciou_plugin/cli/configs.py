"""`ciou adapt` and `ciou recipes`."""

from pathlib import Path
from typing import Any

from typer import Option

import ciou_plugin as ciou
from ciou_plugin.cli.options import CONFIG, SETTINGS, SWAPS, takes
from ciou_plugin.cli.printing import Output
from ciou_plugin.reporting.tables import Table


@takes("force", *SETTINGS, *SWAPS)
def adapt(
    config: str = CONFIG,
    output: Path = Option(..., "--output", "-o", metavar="FILE", help="The config to write."),
    reset_nms: bool = Option(False, "--reset-nms", help="Replace its settings of our NMS by the recipes'."),
    merge_only: bool = Option(
        False, "--merge-only", help="Keep the stock NMS's boxes and scores, and only place them better."
    ),
    **keywords: Any,
) -> Output:
    """Write a short config that puts our loss and NMS into a stock one."""
    own = ciou.load_config(config, keywords["cfg_options"], keywords["imports"])
    adapted = own.adapted(keywords["loss"], keywords["loss_weight"], keywords["nms_only"], reset_nms, merge_only)
    adapted.save(output, keywords["force"])
    changes = adapted.changes or ["Nothing to change: the config already has what was asked for."]
    return Output({"config": output, "changes": changes}, [*changes, f"Wrote {output}"])


@takes()
def recipes(**keywords: Any) -> Output:
    """List the shipped recipes. Any command takes their names in place of a config file."""
    from ciou_plugin.hosts.recipes import shipped

    rows = []
    for name, path in shipped().items():
        first_comment = path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        rows.append({"name": name, "summary": first_comment, "path": str(path)})
    title = "Recipes (without its host, a name means MMDetection's if that is installed and has one)"
    table = Table(title, ["Name", "Detector"], [[row["name"], row["summary"]] for row in rows])
    return Output({"recipes": rows}, [table])
