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

from ciou_plugin.engine import processes
from ciou_plugin.progress import reworded

if TYPE_CHECKING:
    from ciou_plugin.reporting import tables

out = Console(markup=False, emoji=False, highlight=False, width=None if os.isatty(1) else 200)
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
    out.print(reworded(text), soft_wrap=True)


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
    out.print(table)


def print_report_table(table: tables.Table) -> None:
    print_table(table.title, table.header, table.rows)


def print_metrics(metrics: Mapping[str, Any], as_json: bool) -> None:
    """What `evaluate` returns. Of the processes that a launcher started, the first alone prints."""
    if not processes.is_first():
        return
    if as_json:
        print_json(metrics)
    elif "rules" in metrics:
        _print_scores(metrics)
    else:
        print_line("Nothing was scored, as the split has no labels.")
        print_line(f"{metrics['detections']:,} detections in {metrics['images']:,} images: {metrics['results']}")


def print_classes(title: str, classes: Mapping[str, Mapping[str, Any]]) -> None:
    """Any AP and AR of each class, and its figures at the operating point."""
    shares = [*(key for key in next(iter(classes.values())) if key.startswith("A")), "precision", "recall"]
    columns = {key[0].upper() + key[1:]: [percent(each[key]) for each in classes.values()] for key in shares}
    for header, key in (("Found", "detections"), ("Objects", "objects"), ("Cut", "score_threshold")):
        columns[header] = [f"{each[key]:,}" for each in classes.values()]
    if len(set(columns["Cut"])) == 1:
        del columns["Cut"]
    print_table(f"{title}, in percent", ["Class", *columns], zip(classes, *columns.values(), strict=True))


def _print_scores(metrics: Mapping[str, Any]) -> None:
    """AP and AR for each class, COCO's twelve values, and the operating point."""
    from ciou_plugin.evaluation.metrics import rules_in_words

    titles = {iou_type: IOU_TYPES[iou_type] for iou_type in metrics["per_class"]}
    for iou_type, classes in metrics["per_class"].items():
        print_classes(f"{titles[iou_type]} by class", classes)
    for prefix, title in (("AP", "Average precision"), ("AR", "Average recall")):
        names = [name for name in metrics[iou_type] if name.startswith(prefix)]
        rows = [[what, *(percent(metrics[key][name]) for name in names)] for key, what in titles.items()]
        print_table(f"{title}, in percent", ["", *names], rows)
    print_table(
        "Operating point, at IoU 0.5",
        ["", "Score from", "Precision", "Recall", "F1", "Duplicates", "Count error"],
        [[titles[key], *_operating_cells(point)] for key, point in metrics["operating_point"].items()],
    )
    print_line(f"\n{rules_in_words(metrics['max_dets'], metrics['rules'] == 'LVIS')}")
    if empty := metrics["images_without_detections"]:
        print_line(f"Images with no detection: {empty:,} of {metrics['images']:,}. Their objects count as missed.")
    if "best" in metrics:
        runs = {"Last": metrics, "Best": metrics["best"]}
        rows = [[name, run["checkpoint"], *(percent(run[key]["AP"]) for key in titles)] for name, run in runs.items()]
        header = ["", "File", *(f"{what}, AP" for what in titles.values())]
        print_table("Checkpoints (the tables above are the last one's)", header, rows, text_columns=2)
    if "plots" in metrics:
        print_line(f"\nPlots: {', '.join(metrics['plots'])}")
    if "work_dir" in metrics:
        print_line(f"\nCheckpoint: {metrics['checkpoint']}\nmetrics.json and results.json: {metrics['work_dir']}")


def _operating_cells(point: Mapping[str, Any]) -> list[str]:
    shares = (percent(point[name]) for name in ("precision", "recall", "f1"))
    return [str(point["score_threshold"]), *shares, f"{point['duplicates']:,}", f"{point['count_error']:.2f}"]
