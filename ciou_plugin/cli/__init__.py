"""The `ciou` command: it parses, calls the Python API and prints. That imports late, so help is quick."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    from ciou_plugin.cli.app import run
    from ciou_plugin.engine.processes import launched_count, own_process

    own_process()
    atexit.register(gc.freeze)  # which spares the exit a visit to each of a host's objects
    try:
        run(sys.argv[1:] if arguments is None else arguments)
    except SystemExit as stop:
        if stop.code or launched_count() == 1:
            raise
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)  # gloo's threads can abort an interpreter that shuts down around them
