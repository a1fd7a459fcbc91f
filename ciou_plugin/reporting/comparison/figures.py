"""The plots and pictures of a comparison's report."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.evaluation.bootstrap import RECALLS
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.convergence import Curve
from ciou_plugin.evaluation.findings import Findings, Scored, results_of
from ciou_plugin.evaluation.matches import AT_50, AT_75
from ciou_plugin.evaluation.results import Results
from ciou_plugin.reporting import drawing, plots
from ciou_plugin.reporting.comparison import summary, wording
from ciou_plugin.reporting.tables import OURS

MOST_CLASSES = 20  # in a plot; the table has all
MOST_WITH_BOTH_NMS = 3  # models in a plot of precision
EXAMPLES_EACH_WAY = 3  # shared between the rows, but at least one for each
PICTURE_SIDE = 640


class Shown(NamedTuple):
    caption: str
    address: str  # a data address, so that the page needs no other file


def overview(named: dict[str, Findings]) -> list[Shown]:
    found = [
        (label, each.differences[contrast][iou_type].metrics["AP"])
        for label, each, contrast, iou_type in summary.leading_differences(named)
    ]
    rows = [(label, difference) for label, difference in found if difference]
    return (
        [Shown("Differences in AP, with 95% intervals. Rings are single seeds.", plots.intervals(rows, "AP"))]
        if rows
        else []
    )


def _over_time(
    findings: Findings, iou_type: IouType, read: Callable[[Scored], Curve], name: str, when: str
) -> list[Shown]:
    curves = {}
    for arm in findings.comparison.arms:
        seeds = list(filter(None, map(read, findings.scored[arm][iou_type])))
        if seeds and (iterations := sorted(set.intersection(*map(set, seeds)))):
            curves[arm.model] = iterations, np.array([[each[at] for at in iterations] for each in seeds], np.float64)
    spans = ", and the band spans them" if len(curves) <= plots.MOST_BANDS else ""
    band = f" The line is the mean of the seeds{spans}." if findings.seeds > 1 else ""
    return [Shown(f"{name} {when}.{band}", plots.training(curves, name))] if curves else []


def training(findings: Findings, iou_type: IouType) -> list[Shown]:
    """The AP, and after the last kind of AP the loss."""
    name = f"{wording.IOU_TYPES[iou_type]} AP"
    shown = _over_time(
        findings, iou_type, lambda run: {at: 100 * ap for at, ap in run.history.items()}, name, "at each validation"
    )
    if iou_type == findings.comparison.iou_types[-1]:
        shown += _over_time(
            findings,
            iou_type,
            lambda run: {each["iteration"]: each["loss"] for each in run.steps},
            "Training loss",
            "of all terms",
        )
    return shown


def precision_recall(findings: Findings, iou_type: IouType) -> list[Shown]:
    models = list(dict.fromkeys(arm.model for arm in findings.comparison.arms))
    arms = [arm for arm in findings.comparison.arms if len(models) <= MOST_WITH_BOTH_NMS or arm.nms != OURS]
    means = {arm: np.mean([run.curves for run in findings.scored[arm][iou_type]], axis=0) for arm in arms}
    return [
        Shown(
            f"{wording.IOU_TYPES[iou_type]} precision and recall at IoU {iou}, averaged over classes and seeds.",
            plots.precision_recall(
                RECALLS, {arm.name: (models.index(arm.model), arm.nms == OURS, mean[at]) for arm, mean in means.items()}
            ),
        )
        for iou, at in (("0.5", AT_50), ("0.75", AT_75))
    ]


def breakdown(findings: Findings, contrast: Contrast, iou_type: IouType) -> list[Shown]:
    shown = []
    metric = f"{wording.IOU_TYPES[iou_type].lower()} AP"
    for by, found in summary.breakdown(findings, contrast, iou_type).items():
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
    key: dict[str, str]  # each drawn class's colour. Captions in the picture would cover the objects


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _picture(findings: Findings, results: Results, image: int, cut: float) -> str:
    dataset, found = (
        findings.dataset,
        Detections(_corners(results.boxes), results.scores, results.labels, results.masks),
    )
    found = found.select((results.image == image) & (results.scores >= cut))
    truth = _corners(dataset.objects.boxes[(dataset.objects.image == image) & ~dataset.objects.crowd])
    picture = drawing.draw(
        dataset.images[image], found, dataset.classes, truth=truth, side=PICTURE_SIDE, captions=False
    )
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def examples(findings: Findings, contrast: Contrast) -> list[Example]:
    """The images on which the first pair of finished runs differ most, as many in favour of either."""
    arms = findings.sides(contrast)
    pair = next((at for at in range(findings.seeds) if not any(arm.runs[at].diverged for arm in arms)), None)
    if pair is None:
        return []
    runs = [findings.scored[arm][findings.comparison.iou_types[0]][pair].mistakes for arm in arms]
    results = [results_of(arm.runs[pair], findings.folder, findings.dataset) for arm in arms]
    gain = (runs[0].per_image - runs[1].per_image).round(6)
    order = np.argsort(-gain, kind="stable")
    count = max(EXAMPLES_EACH_WAY // len(wording.between_rows(findings)), 1)
    chosen = [image for image in order[:count] if gain[image] > 0]
    chosen += [image for image in order[::-1][:count] if gain[image] < 0]

    def key(image: int) -> dict[str, str]:
        drawn = [
            each.labels[(each.image == image) & (each.scores >= run.cut)]
            for each, run in zip(results, runs, strict=True)
        ]
        return {findings.dataset.classes[label]: drawing.colour(label) for label in np.unique(np.concatenate(drawn))}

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
            key(image),
        )
        for image in chosen
    ]
