"""Results on standard output: tables for people, or one JSON object."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from ciou_plugin.data.records import IouType
    from ciou_plugin.evaluation.metrics import Scores
    from ciou_plugin.evaluation.operating_point import OperatingPoint
    from ciou_plugin.reporting import tables

out = Console(markup=False, emoji=False, highlight=False)
IOU_TYPES = {"bbox": "Boxes", "segm": "Masks"}


@contextmanager
def working() -> Iterator[None]:
    """Send whatever a host, a config or a child process prints to standard error, until the results are ready."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def print_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, allow_nan=False))


def print_line(text: str) -> None:
    out.print(text, soft_wrap=True)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.2f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """The first `text_columns` columns are set left, the rest right. Nothing is cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, name in enumerate(header):
        table.add_column(name, justify="left" if position < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    out.print(f"\n{title}", style="bold", soft_wrap=True)
    out.print(table, width=None if out.is_terminal else 200)


def print_report_table(table: tables.Table) -> None:
    if not table.grouped:
        print_table(table.title, table.header, table.rows, text_columns=table.align.index("r"))
        return
    for name, rows in table.groups():
        print_table(f"{table.title}: {name}", table.header[1:], rows)


def print_scores(scores: Mapping[IouType, Scores], as_json: bool, **more: Any) -> None:
    """AP and AR for each class, COCO's twelve values, and the operating point. `more` joins the JSON object."""
    from ciou_plugin.evaluation.metrics import scores_as_json

    if as_json:
        print_json({**scores_as_json(scores), **more})
        return
    first = next(iter(scores.values()))
    for iou_type, each in scores.items():
        names = list(next(iter(each.per_class.values())))
        rows = [[name, *map(percent, values.values())] for name, values in each.per_class.items()]
        print_table(f"{IOU_TYPES[iou_type]} by class, in percent", ["Class", *names], rows)
    for prefix, title in (("AP", "Average precision"), ("AR", "Average recall")):
        names = [name for name in first.summary if name.startswith(prefix)]
        rows = [[IOU_TYPES[key], *(percent(each.summary[name]) for name in names)] for key, each in scores.items()]
        print_table(f"{title}, in percent", ["", *names], rows)
    print_table(
        "Operating point, at IoU 0.5",
        ["", "Score from", "Precision", "Recall", "F1", "Duplicates", "Count error"],
        [[IOU_TYPES[iou_type], *_operating_cells(each.operating_point)] for iou_type, each in scores.items()],
    )
    print_line(f"\n{first.rules}")
    if first.images_without_detections:
        print_line(
            f"Images with no detection: {first.images_without_detections:,} of {first.images:,}. "
            "Their objects count as missed."
        )


def _operating_cells(point: OperatingPoint) -> list[str]:
    shares = map(percent, (point.precision, point.recall, point.f1))
    return [str(point.score_threshold), *shares, f"{point.duplicates:,}", f"{point.count_error:.2f}"]
