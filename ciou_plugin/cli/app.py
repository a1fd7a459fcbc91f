"""The list of commands, and what happens around all of them."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import typer

from ciou_plugin import progress
from ciou_plugin.cli import configs, data, detectors, experiments
from ciou_plugin.cli.failures import explain

app = typer.Typer(
    help="Complete-IoU loss and NMS for MMDetection and Detectron2: train, test, compare and tune.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (experiments.demo, detectors.train, detectors.test, detectors.detect, detectors.export):
    app.command()(_command)
app.command("eval")(detectors.evaluate)
for _command in (configs.adapt, configs.recipes, experiments.tune_nms, experiments.compare, experiments.simulate):
    app.command()(_command)
app.add_typer(data.app, name="data")


def _as_typer_reads_them(arguments: Sequence[str]) -> list[str]:
    """Rewrite the two spellings of the hosts' scripts that Typer lacks: a list after one flag, an optional value."""
    result: list[str] = []
    flag = ""
    for word in arguments:
        if flag == "--cfg-options" and "=" in word and not word.startswith("-"):
            result += [word] if result[-1] == flag else [flag, word]
            continue
        if flag == "--resume" and word.endswith((".pth", ".pkl")):
            result[-1] = "--resume-from"
        if (flag, word) != ("--resume", "auto"):
            result.append(word)
        flag = word
    return result


def _flags(command: Any, arguments: Sequence[str]) -> dict[str, str]:
    """The flag for each keyword of the Python API. Those of the command that runs come before the others'."""
    named = getattr(command, "commands", {})
    inner = [_flags(named[name], arguments) for name in sorted(named, key=lambda name: name in arguments[:2])]
    own = {
        each.name: max(each.opts[:2], key=lambda flag: flag[:2] == "--")
        for each in command.params
        if each.opts[0][0] == "-"
    }
    return {name: flag for flags in (*inner, own) for name, flag in flags.items()}


def run(arguments: Sequence[str]) -> None:
    command = typer.main.get_command(app)
    progress.flags.update(_flags(command, arguments))
    try:
        command(_as_typer_reads_them(arguments), prog_name="ciou")
    except Exception as error:
        sentence = explain(error)
        if sentence is None or os.environ.get("CIOU_TRACEBACK"):
            raise
        sys.exit(f"Error: {progress.reworded(sentence)}")
    finally:
        progress.flags.clear()
