"""COCO's AP and AR, computed by hotcoco."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import hotcoco
import msgspec
import numpy as np

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import IouType, Source
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.results import Results, read_results

ALL, SMALL, MEDIUM, LARGE = range(4)  # positions on the axis of object sizes
AT_50, AT_75 = 0, 5  # positions on the axis of IoU thresholds


@dataclass(frozen=True)
class Scores:
    """Fractions between 0 and 1, or None where there is no object to find."""

    summary: dict[str, float | None]  # AP, AP50, AP75, APs, APm, APl, AR1, AR10, AR100, ARs, ARm, ARl
    per_class: dict[str, dict[str, float | None]]  # AP, AP50, AP75, AR100


def evaluator(dataset: Dataset, results: Results, iou_type: IouType) -> hotcoco.COCOeval:
    """An evaluator that has not run yet. Its image, category, object and detection ids are positions plus 1."""
    objects, with_masks = dataset.objects, iou_type == "segm"
    if with_masks and objects.masks is None:
        raise ValueError("read the data set with masks=True to score masks")
    if with_masks and results.masks is None and len(results):
        raise UserError("The detections have no masks: score their boxes, with the IoU type bbox.")
    truth = hotcoco.COCO.from_arrays(
        [{"id": id_, "width": w, "height": h} for id_, (w, h) in enumerate(dataset.sizes.tolist(), 1)],
        [{"id": id_, "name": name} for id_, name in enumerate(dataset.classes, 1)],
        objects.image + 1,
        objects.labels + 1,
        objects.boxes,
        area=objects.areas,
        iscrowd=objects.crowd,
        segmentation=[msgspec.json.decode(mask) for mask in objects.masks or ()] if with_masks else None,
    )
    rows = np.column_stack([results.image + 1, results.boxes, results.scores, results.labels + 1])
    found = truth.load_res(rows, segmentation=list(results.masks) if with_masks and results.masks else None)
    if results.masks and (with_masks or results.sized_by_masks):
        # As in both hosts, a mask counts as small, medium or large by its own area, not by its box's.
        found.update_anns(ids=np.arange(len(results)) + 1, area=hotcoco.mask.area(results.masks).astype(np.float64))
    return hotcoco.COCOeval(truth, found, iou_type)


def evaluate_files(truth: Path, results: Path, iou_type: IouType) -> Scores:
    """Score a results file against an annotation file, or against the validation split of a folder."""
    source = find_split(DataSpec(truth), "val") if truth.is_dir() else Source(truth)
    dataset = read_dataset(source, masks=iou_type == "segm", check_images=False)
    return evaluate(dataset, read_results(results, dataset), iou_type)


def evaluate(dataset: Dataset, results: Results, iou_type: IouType) -> Scores:
    scorer = evaluator(dataset, results, iou_type)
    scorer.evaluate()
    scorer.accumulate()
    tables = scorer.eval
    assert tables is not None
    precision = tables["precision"][..., -1]  # threshold x recall x class x size, at 100 detections
    recall = tables["recall"]  # threshold x class x size x (1, 10 and 100 detections)
    by_class = {
        "AP": precision[..., ALL],
        "AP50": precision[AT_50, ..., ALL],
        "AP75": precision[AT_75, ..., ALL],
        "APs": precision[..., SMALL],
        "APm": precision[..., MEDIUM],
        "APl": precision[..., LARGE],
        "AR1": recall[..., ALL, 0],
        "AR10": recall[..., ALL, 1],
        "AR100": recall[..., ALL, 2],
        "ARs": recall[..., SMALL, 2],
        "ARm": recall[..., MEDIUM, 2],
        "ARl": recall[..., LARGE, 2],
    }
    # A class with no object of a size holds -1 throughout, so that its mean is negative too.
    means = {name: values.mean(axis=tuple(range(values.ndim - 1))) for name, values in by_class.items()}
    return Scores(
        {name: float(values[values >= 0].mean()) if values.max() >= 0 else None for name, values in means.items()},
        {
            name: {key: float(v) if (v := means[key][label]) >= 0 else None for key in ("AP", "AP50", "AP75", "AR100")}
            for label, name in enumerate(dataset.classes)
        },
    )
