"""The plots and pictures of a comparison's report."""

from __future__ import annotations

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.evaluation.bootstrap import RECALLS
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.convergence import Curve
from ciou_plugin.evaluation.findings import Findings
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
    rows = [
        (label, found)
        for label, findings, contrast, iou_type in summary.leading_differences(named)
        if (found := findings.differences[contrast][iou_type]["AP"])
    ]
    caption = "Differences in AP, with 95% intervals. Rings are single seeds."
    return [Shown(caption, plots.intervals(rows, "AP"))] if rows else []


def training(findings: Findings) -> list[Shown]:
    """Each kind of AP at each validation, and the loss."""
    curves: dict[str, dict[str, Sequence[Curve]]] = defaultdict(dict)
    for setup, scored in findings.scored.items():
        for iou_type, runs in scored.items():
            if seeds := [{at: 100 * ap for at, ap in run.history.items()} for run in runs if run.history]:
                curves[f"{wording.IOU_TYPES[iou_type]} AP at each validation"][setup.model] = seeds
        if seeds := [{each["iteration"]: each["loss"] for each in run.steps} for run in runs if run.steps]:
            curves["Training loss of all terms"][setup.model] = seeds
    seeds_note = " A line is the mean of the seeds, and a band spans them." * (findings.seeds > 1)
    return [Shown(f"{name}.{seeds_note}", plots.training(each, name)) for name, each in curves.items()]


def precision_recall(findings: Findings, iou_type: IouType) -> list[Shown]:
    models = list(dict.fromkeys(setup.model for setup in findings.comparison.setups))
    setups = [setup for setup in findings.comparison.setups if len(models) <= MOST_WITH_BOTH_NMS or setup.nms != OURS]
    means = {setup: np.mean([run.curves for run in findings.scored[setup][iou_type]], axis=0) for setup in setups}
    return [
        Shown(
            f"{wording.IOU_TYPES[iou_type]} precision and recall at IoU {iou}, averaged over classes and seeds.",
            plots.precision_recall(
                RECALLS,
                {setup.name: (models.index(setup.model), setup.nms == OURS, mean[at]) for setup, mean in means.items()},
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


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _picture(dataset: Dataset, image: int, results: Results, drawn: np.ndarray) -> str:
    found = Detections(_corners(results.boxes), results.scores, results.labels, results.masks).select(drawn)
    truth = _corners(dataset.objects.boxes[(dataset.objects.image == image) & ~dataset.objects.crowd])
    picture = drawing.draw(
        dataset.images[image], found, dataset.classes, truth=truth, side=PICTURE_SIDE, captions=False
    )
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def examples(findings: Findings, contrast: Contrast) -> Iterator[tuple[str, list[Shown], dict[str, str]]]:
    """The images on which the first pair of finished runs differ most, as many in favour of either.

    Each has its name, a panel for each side, and each drawn class's colour: captions would cover the objects.
    """
    setups, dataset = findings.sides(contrast), findings.dataset
    pair = next((at for at in range(findings.seeds) if not any(setup.runs[at].diverged for setup in setups)), None)
    if pair is None:
        return
    runs = [findings.first_scored(setup)[pair].mistakes for setup in setups]
    results = [findings.comparison.scoring.read(setup.runs[pair], findings.folder, dataset) for setup in setups]
    gain = (runs[0].per_image - runs[1].per_image).round(6)
    order, count = np.argsort(-gain, kind="stable"), max(EXAMPLES_EACH_WAY // len(wording.between_rows(findings)), 1)
    for image in (*order[gain[order] > 0][:count], *order[gain[order] < 0][::-1][:count]):
        panels, labels = [], set()
        for setup, run, found in zip(setups, runs, results, strict=True):
            drawn = (found.image == image) & (found.scores >= run.cut)
            caption = f"{setup.name}: {run.per_image[image]:.1f} mistakes at scores from {run.cut:.2f}"
            panels.append(Shown(caption, _picture(dataset, image, found, drawn)))
            labels.update(found.labels[drawn])
        key = {dataset.classes[label]: drawing.colour(label) for label in sorted(labels)}
        yield dataset.images[image].path.name, panels, key
