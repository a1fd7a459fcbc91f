"""Results on standard output: tables for people, or one JSON object."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple

import rich.table
from rich import box
from rich.console import Console

from ciou_plugin.progress import reworded
from ciou_plugin.reporting.tables import Table, points

Text = Iterable[str | Table]

out = Console(markup=False, emoji=False, highlight=False, width=None if os.isatty(1) else 200)
IOU_TYPES = {"bbox": "Boxes", "segm": "Masks"}


class Output(NamedTuple):
    """What a command has to show. Only one of the first two is read."""

    json: Mapping[str, Any] | Iterator[str]  # the object, or its text in pieces
    text: Text
    failure: Exception | None = None  # which is raised after the results

    def show(self, as_json: bool) -> None:
        if not as_json:
            for part in self.text:
                _print_table(part) if isinstance(part, Table) else out.print(reworded(part), soft_wrap=True)
        elif isinstance(self.json, Mapping):
            print(json.dumps(self.json, allow_nan=False, default=os.fspath))
        else:
            sys.stdout.writelines(self.json)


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


def _print_table(table: Table) -> None:
    """Nothing is cut short."""
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, side in zip(table.header, table.align, strict=True):
        grid.add_column(name, justify="left" if side == "l" else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    out.print(f"\n{table.title}", style="bold", soft_wrap=True)
    out.print(grid)
    if table.note:
        out.print(table.note, soft_wrap=True)


def class_table(title: str, classes: Mapping[str, Mapping[str, Any]]) -> Table:
    """Any AP and AR of each class, and its figures at the operating point."""
    shares = [*(key for key in next(iter(classes.values())) if key.startswith("A")), "precision", "recall"]
    columns = {key[0].upper() + key[1:]: [points(each[key]) for each in classes.values()] for key in shares}
    for header, key in (("Found", "detections"), ("Objects", "objects"), ("Cut", "score_threshold")):
        columns[header] = [f"{each[key]:,}" for each in classes.values()]
    if len(set(columns["Cut"])) == 1:
        del columns["Cut"]
    return Table(f"{title}, in percent", ["Class", *columns], [*zip(classes, *columns.values(), strict=True)])


def metrics_text(metrics: Mapping[str, Any]) -> Text:
    """What `evaluate` returns: AP and AR for each class, COCO's twelve values, and the operating point."""
    from ciou_plugin.evaluation.metrics import rules_in_words

    if "rules" not in metrics:
        yield "Nothing was scored, as the split has no labels."
        yield f"{metrics['detections']:,} detections in {metrics['images']:,} images: {metrics['results']}"
        return
    titles = {iou_type: IOU_TYPES[iou_type] for iou_type in metrics["per_class"]}
    for iou_type, classes in metrics["per_class"].items():
        yield class_table(f"{titles[iou_type]} by class", classes)
    for prefix, title in (("AP", "Average precision"), ("AR", "Average recall")):
        names = [name for name in metrics[iou_type] if name.startswith(prefix)]
        rows = [[what, *(points(metrics[key][name]) for name in names)] for key, what in titles.items()]
        yield Table(f"{title}, in percent", ["", *names], rows)
    rows = []
    for iou_type, point in metrics["operating_point"].items():
        cut, *shares, duplicates, count_error = point.values()
        rows.append([titles[iou_type], str(cut), *map(points, shares), f"{duplicates:,}", f"{count_error:.2f}"])
    header = ["", "Score from", "Precision", "Recall", "F1", "Duplicates", "Count error"]
    yield Table("Operating point, at IoU 0.5", header, rows)
    yield f"\n{rules_in_words(metrics['max_dets'], metrics['rules'] == 'LVIS')}"
    if empty := metrics["images_without_detections"]:
        yield f"Images with no detection: {empty:,} of {metrics['images']:,}. Their objects count as missed."
    if best := metrics.get("best"):
        yield f"\nBest checkpoint, with box AP {points(best['bbox']['AP'])}: {best['checkpoint']}"
    if "plots" in metrics:
        yield f"\nPlots: {', '.join(metrics['plots'])}"
    if "work_dir" in metrics:
        yield f"\nCheckpoint: {metrics['checkpoint']}\nmetrics.json and results.json: {metrics['work_dir']}"
