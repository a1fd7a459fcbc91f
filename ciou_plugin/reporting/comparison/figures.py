"""The plots and pictures of a comparison's report."""

from __future__ import annotations

import base64
import io
from typing import NamedTuple

import numpy as np

from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.evaluation.bootstrap import RECALLS
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.findings import Findings
from ciou_plugin.evaluation.metrics import AT_50, AT_75
from ciou_plugin.evaluation.results import Results, read_results
from ciou_plugin.files import read_stored
from ciou_plugin.reporting import drawing, plots
from ciou_plugin.reporting.comparison import summary
from ciou_plugin.reporting.tables import OURS

MOST_CLASSES = 20  # in a plot; the table has all
EXAMPLES_EACH_WAY = 3
PICTURE_SIDE = 480
MOST_CAPTIONS = 10  # more would hide the boxes


class Shown(NamedTuple):
    caption: str
    address: str  # a data address, so that the page needs no other file


def overview(findings: Findings, kind: IouType) -> list[Shown]:
    found = [(c, findings.differences[c][kind].metrics["AP"]) for c in summary.leading(findings)]
    rows = [(summary.question(findings, contrast), difference) for contrast, difference in found if difference]
    rings = " Rings are single seeds." if findings.seeds > 1 else ""
    metric = f"{summary.KINDS[kind].lower()} AP"
    return (
        [Shown(f"Differences in {metric}, with 95% intervals.{rings}", plots.intervals(rows, metric))] if rows else []
    )


def training(findings: Findings, kind: IouType) -> list[Shown]:
    curves = {}
    for arm in findings.comparison.arms:
        histories = [read_stored(findings.folder / run.history)["validations"] for run in arm.runs if run.history]
        seeds = [{entry["iteration"]: entry[kind]["AP"] for entry in each if kind in entry} for each in histories]
        if seeds and (iterations := sorted(set.intersection(*map(set, seeds)))):
            curves[arm.model] = iterations, np.array([[each[at] for at in iterations] for each in seeds], np.float64)
    band = " The line is the mean of the seeds, and the band spans them." if findings.seeds > 1 else ""
    metric = f"{summary.KINDS[kind]} AP"
    return [Shown(f"{metric} at each validation.{band}", plots.training(curves, metric))] if curves else []


def precision_recall(findings: Findings, kind: IouType) -> list[Shown]:
    models = list(dict.fromkeys(arm.model for arm in findings.comparison.arms))
    means = {arm: np.mean([run.curves for run in scored[kind]], axis=0) for arm, scored in findings.scored.items()}
    return [
        Shown(
            f"{summary.KINDS[kind]} precision and recall at IoU {iou}, averaged over classes and seeds.",
            plots.precision_recall(
                RECALLS, {arm.name: (models.index(arm.model), arm.nms == OURS, mean[at]) for arm, mean in means.items()}
            ),
        )
        for iou, at in (("0.5", AT_50), ("0.75", AT_75))
    ]


def breakdown(findings: Findings, contrast: Contrast, kind: IouType) -> list[Shown]:
    shown = []
    metric = f"{summary.KINDS[kind].lower()} AP"
    for by, found in summary.breakdown(findings, contrast, kind).items():
        rows = [(name, difference) for name, difference in found.items() if difference]
        cut = ""
        if len(rows) > MOST_CLASSES:
            rows.sort(key=lambda row: -row[1].mean)
            cut = f" Of {len(rows)}, those at either end are shown."
            rows = rows[: MOST_CLASSES // 2] + rows[-MOST_CLASSES // 2 :]
        if rows:
            shown.append(Shown(f"Difference in {metric} by {by}.{cut}", plots.intervals(rows, metric)))
    return shown


class Example(NamedTuple):
    file_name: str
    panels: list[Shown]


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _picture(findings: Findings, results: Results, image: int, cut: float) -> str:
    dataset, found = (
        findings.dataset,
        Detections(_corners(results.boxes), results.scores, results.labels, results.masks),
    )
    found = found.select((results.image == image) & (results.scores >= cut))
    truth = _corners(dataset.objects.boxes[(dataset.objects.image == image) & ~dataset.objects.crowd])
    captions = len(truth) <= MOST_CAPTIONS
    picture = drawing.draw(
        dataset.images[image], found, dataset.classes, truth=truth, side=PICTURE_SIDE, captions=captions
    )
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def examples(findings: Findings, contrast: Contrast) -> list[Example]:
    """The images on which the first pair of runs differ most, as many in favour of either."""
    if findings.comparison.validation.fingerprint is None:
        return []
    arms = findings.sides(contrast)
    runs = [findings.scored[arm][findings.comparison.iou_types[0]][0].mistakes for arm in arms]
    results = [read_results(findings.folder / arm.runs[0].results, findings.dataset) for arm in arms]
    gain = (runs[0].per_image - runs[1].per_image).round(6)
    order = np.argsort(-gain, kind="stable")
    chosen = [image for image in order[:EXAMPLES_EACH_WAY] if gain[image] > 0]
    chosen += [image for image in order[::-1][:EXAMPLES_EACH_WAY] if gain[image] < 0]
    return [
        Example(
            findings.dataset.images[image].path.name,
            [
                Shown(
                    f"{arm.name}: {run.per_image[image]:.1f} mistakes at scores from {run.cut:.2f}",
                    _picture(findings, found, image, run.cut),
                )
                for arm, run, found in zip(arms, runs, results, strict=True)
            ],
        )
        for image in chosen
    ]
