"""The plots and pictures of a comparison's report."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.evaluation.bootstrap import RECALLS
from ciou_plugin.evaluation.findings import Findings, Outcome, ScoredSetup
from ciou_plugin.evaluation.interval import Difference
from ciou_plugin.evaluation.matches import AT_50, AT_75
from ciou_plugin.reporting import drawing, plots
from ciou_plugin.reporting.comparison import summary, wording
from ciou_plugin.reporting.tables import OURS

MOST_BANDS = 4  # more would blur into one
MOST_WITH_BOTH_NMS = 6  # setups in a plot of precision
EXAMPLES_EACH_WAY = 3  # shared between the rows, but at least one for each
PICTURE_SIDE = 640


class Shown:
    """A picture as a data address, so that the page needs no other file."""

    def __init__(self, caption: str, picture: Figure | drawing.Picture) -> None:
        buffer, kind = io.BytesIO(), "jpeg"
        if isinstance(picture, Figure):
            kind = "svg+xml"
            picture.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        else:
            picture.save(buffer, "JPEG", quality=85, subsampling=0)
        self.caption = caption
        self.address = f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _intervals(caption: str, rows: Mapping[str, Difference], metric: str) -> Iterator[Shown]:
    """One plot, or none if there is no row."""
    if rows:
        lines = max(plots.label(name).count("\n") for name in rows) + 1
        figure = Figure((plots.WIDTH, 0.7 + 0.14 * len(rows) * (1 + lines)), layout="constrained")
        plots.draw_intervals(figure.subplots(), rows, metric)
        yield Shown(caption, figure)


def _curves(caption: str, curves: Mapping[ScoredSetup, Sequence[Mapping[Any, float]]], **settings: Any) -> Shown:
    """The mean of each setup's seeds, each given as y by x. A model has one colour, and our NMS is dashed."""
    models = list(dict.fromkeys(setup.model for setup in curves))
    legend_lines = sum(plots.label(setup.name).count("\n") + 1 for setup in curves)
    figure = Figure((plots.WIDTH, 3 + 0.09 * legend_lines), layout="constrained")
    axes = figure.subplots()
    for setup, seeds in curves.items():
        x = sorted(set.intersection(*map(set, seeds)))
        y, model = np.array([[seed[at] for at in x] for seed in seeds]), models.index(setup.model)
        colour = f"C{model}"
        style = "o--" if setup.nms == OURS or model >= len(plots.COLOURS) else "o-"
        axes.plot(x, y.mean(axis=0), style, color=colour, ms=3 * (len(x) < 30), label=plots.label(setup.name))
        if len(seeds) > 1 and len(models) <= MOST_BANDS and setup.nms != OURS:
            axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=colour, alpha=0.15, linewidth=0)
    axes.set(**settings)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2)
    band = ", and a band spans them" if axes.collections else ""
    return Shown(f"{caption}. A line is the mean of the seeds{band}.", figure)


def overview(named: dict[str, Findings]) -> Iterator[Shown]:
    rows = {label: found for label, *_, found in summary.leading_differences(named) if found}
    return _intervals("Differences in AP, with 95% intervals. Rings are single seeds.", rows, "AP")


def training(findings: Findings) -> list[Shown]:
    """Each kind of AP at each validation, and the loss."""
    curves: dict[str, dict] = defaultdict(dict)
    for setup in findings.setups:
        for iou_type in findings.comparison.iou_types:
            histories = (run.scored[iou_type].history for run in setup.runs)
            if seeds := [{at: 100 * ap for at, ap in each.items()} for each in histories if each]:
                curves[f"{wording.IOU_TYPES[iou_type]} AP at each validation"][setup] = seeds
        if seeds := [{each["iteration"]: each["loss"] for each in run.steps} for run in setup.runs if run.steps]:
            curves["Training loss of all terms"][setup] = seeds
    return [_curves(name, each, xlabel="Iteration", ylabel=name, xlim=(0, None)) for name, each in curves.items()]


def precision_recall(findings: Findings, iou_type: IouType) -> Iterator[Shown]:
    for iou, at in ((0.5, AT_50), (0.75, AT_75)):
        curves = {
            setup: [dict(zip(RECALLS, run.scored[iou_type].curves[at], strict=True)) for run in setup.runs]
            for setup in findings.setups
            if len(findings.setups) <= MOST_WITH_BOTH_NMS or setup.nms != OURS
        }
        caption = f"{wording.IOU_TYPES[iou_type]} precision and recall at IoU {iou}, averaged over classes"
        yield _curves(caption, curves, **plots.RECALL_AXES)


def breakdown(findings: Findings, outcome: Outcome, iou_type: IouType) -> Iterator[Shown]:
    metric, half = f"{wording.IOU_TYPES[iou_type].lower()} AP", plots.MOST_CLASSES // 2
    for by, found in summary.breakdown(findings, outcome, iou_type).items():
        caption, rows = f"Difference in {metric} by {by}.", [(name, each) for name, each in found.items() if each]
        if len(rows) > plots.MOST_CLASSES:
            caption += f" Of {len(rows)}, those at either end are shown."
            rows.sort(key=lambda row: -row[1].mean)
            del rows[half:-half]
        yield from _intervals(caption, dict(rows), metric)


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def examples(findings: Findings, outcome: Outcome) -> Iterator[tuple[str, list[Shown], dict[str, str]]]:
    """The images on which the first pair of finished runs differ most, as many in favour of either.

    Each has its name, a panel for each side, and each drawn class's colour: captions would cover the objects.
    """
    setups, dataset = (outcome.baseline, outcome.candidate), findings.dataset
    pairs = zip(outcome.baseline.runs, outcome.candidate.runs, strict=True)
    pair = next((pair for pair in pairs if not any(run.diverged for run in pair)), None)
    if pair is None:
        return
    runs = [run.first for run in pair]
    results = [findings.comparison.scoring.read(run, findings.folder, dataset) for run in pair]
    gain = (runs[0].mistakes - runs[1].mistakes).round(6)
    order = np.argsort(-gain, kind="stable")
    count = max(EXAMPLES_EACH_WAY // len(wording.between_rows(findings)), 1)
    for at in (*order[gain[order] > 0][:count], *order[gain[order] < 0][::-1][:count]):
        image, panels, labels = dataset.images[at], [], set[int]()
        truth = _corners(dataset.objects.boxes[(dataset.objects.image == at) & ~dataset.objects.crowd])
        for setup, run, every in zip(setups, runs, results, strict=True):
            cut = run.scores.operating_point.score_threshold
            found = Detections(_corners(every.boxes), every.scores, every.labels, every.masks)
            found = found.select((every.image == at) & (every.scores >= cut))
            picture = drawing.draw(image, found, None, truth=truth, side=PICTURE_SIDE)
            panels.append(Shown(f"{setup.name}: {run.mistakes[at]:.1f} mistakes at scores from {cut:.2f}", picture))
            labels.update(found.labels)
        yield image.path.name, panels, {dataset.classes[label]: drawing.colour(label) for label in sorted(labels)}
