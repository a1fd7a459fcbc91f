"""The list of commands, and what happens around all of them."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import typer

from ciou_plugin.cli import compare, configs, data, demo, detect, evaluate, export, simulate, test, train, tune
from ciou_plugin.cli.failures import explain
from ciou_plugin.progress import outlive_readers

app = typer.Typer(
    help="Complete-IoU loss and NMS for MMDetection and Detectron2: train, test, compare and tune.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(train.train)
app.command()(test.test)
app.command("eval")(evaluate.evaluate)
app.command()(configs.adapt)
app.command()(compare.compare)
app.command()(tune.tune_nms)
app.command()(detect.detect)
app.command()(export.export)
app.command()(simulate.simulate)
app.command()(configs.recipes)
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


def run(arguments: Sequence[str]) -> None:
    outlive_readers()
    try:
        app(_as_typer_reads_them(arguments), prog_name="ciou", obj=list(arguments))
    except Exception as error:
        sentence = explain(error)
        if sentence is None or os.environ.get("CIOU_TRACEBACK"):
            raise
        sys.exit(f"Error: {sentence}")
