"""`ciou demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from ciou_plugin.cli import options, printing
from ciou_plugin.cli.compare import print_findings


def demo(
    work_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where to save. Finished runs there are reused.", show_default="work_dirs/demo"),
    ] = None,
    seeds: options.Seeds = None,
    jobs: options.Jobs = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train a small detector with GIoU and with CIoU on generated shapes, and compare losses and NMS."""
    from ciou_plugin.experiments import demo

    with printing.working():
        findings = demo.demo(work_dir, seeds, jobs, device)
    print_findings(findings, as_json)
