"""The `ciou` command: arguments and printing. Commands import what they need when they run, so help is quick."""

from __future__ import annotations

import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    from ciou_plugin.cli.app import run

    run(sys.argv[1:] if arguments is None else arguments)
