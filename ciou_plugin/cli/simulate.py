"""`ciou simulate`: the paper's convergence experiment."""

from __future__ import annotations

import os
from enum import Enum
from typing import Annotated

from typer import Option

from ciou_plugin.cli import options, printing
from ciou_plugin.progress import note

SHOWN_STEPS = (20, 40, 80, 160, 200)


class Gradients(str, Enum):
    true = "true"
    published = "published"


def simulate(
    gradients: Annotated[
        Gradients,
        Option(help="The losses' true gradients, or the directions that the paper's authors derived."),
    ] = Gradients.true,
    points: Annotated[int, Option(min=10, max=200_000, help="Start points, with 343 cases each.")] = 5000,
    work_dir: options.WorkDir = None,
    as_json: options.Json = False,
) -> None:
    """The DIoU paper's convergence experiment for every loss, with pictures of the losses."""
    if os.environ.pop("NUMBA_DISABLE_JIT", "0") != "0":
        note("The simulation exists only as compiled code, so NUMBA_DISABLE_JIT does not apply to it.")
    from ciou_plugin.experiments.simulate.cases import LOSSES
    from ciou_plugin.experiments.simulate.run import run

    with printing.working():
        summary = run(points, gradients is Gradients.published, work_dir)
    if as_json:
        printing.print_json(summary)
        return
    rows = [
        [LOSSES[name].title, *(f"{curve[step]:.4f}" for step in SHOWN_STEPS), f"{summary['total_error'][name]:,.0f}"]
        for name, curve in summary["mean_error"].items()
    ]
    header = ["Loss", *(f"Step {step}" for step in SHOWN_STEPS), "Final total"]
    printing.print_table(f"Mean error in {summary['cases']:,} cases, with {gradients.value} gradients", header, rows)
    printing.print_line(f"\nThe pictures and simulation.json are in {summary['work_dir']}")
