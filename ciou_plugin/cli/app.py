"""The list of commands, and what happens around all of them."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import Any

import typer

from ciou_plugin import progress
from ciou_plugin.cli import commands, data
from ciou_plugin.cli.failures import explain
from ciou_plugin.engine.processes import find_launch, own_process

app = typer.Typer(
    help="Complete-IoU loss and NMS for MMDetection and Detectron2: train, test, compare and tune.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (commands.demo, commands.train, commands.test, commands.detect, commands.export):
    app.command()(_command)
app.command("eval")(commands.evaluate)
for _command in (commands.adapt, commands.recipes, commands.tune_nms, commands.compare, commands.simulate):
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


def _register_flags(command: Any, arguments: Sequence[str]) -> None:
    """Store the flag for each keyword of the Python API. Those of the command that runs replace the others'."""
    named = getattr(command, "commands", {})
    for name in sorted(named, key=lambda name: name in arguments[:2]):
        _register_flags(named[name], arguments)
    for each in command.params:
        if each.param_type_name == "option":
            progress.flags[each.name] = next(flag for flag in each.opts if flag.startswith("--"))


def main(arguments: Sequence[str] | None = None) -> None:
    own_process()
    atexit.register(gc.freeze)  # which spares the exit a visit to each of a host's objects
    command, arguments = typer.main.get_command(app), sys.argv[1:] if arguments is None else arguments
    _register_flags(command, arguments)
    try:
        command(_as_typer_reads_them(arguments), prog_name="ciou")
    except SystemExit as stop:
        if stop.code or find_launch().size == 1:
            raise
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)  # gloo's threads can abort an interpreter that shuts down around them
    except Exception as error:
        sentence = explain(error)
        if sentence is None or os.environ.get("CIOU_TRACEBACK"):
            raise
        sys.exit(f"Error: {progress.reworded(sentence)}")
    finally:
        progress.flags.clear()
