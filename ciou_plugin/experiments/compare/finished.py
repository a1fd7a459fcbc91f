"""A comparison of runs that were made elsewhere: work folders of `ciou train` or `ciou test`, or COCO results files."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ciou_plugin.data.dataset import Dataset, fingerprint, read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import IouType, Source
from ciou_plugin.engine.workdir import HISTORY, METRICS, RESULTS, read_record
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import Arm, Comparison, Contrast, Run, Validation
from ciou_plugin.evaluation.results import read_results
from ciou_plugin.files import read_stored


def _expand(patterns: Sequence[str], flag: str) -> list[Path]:
    paths: list[Path] = []
    for pattern in patterns:
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207  (it may be absolute)
        if not found:
            raise UserError(f"There is no {pattern}: give {flag} a work folder or a COCO results file.")
        paths += [Path(each).resolve() for each in found]
    if len(set(paths)) < len(paths):
        raise UserError(f"{flag} names one run twice, which would pass for two seeds that agree: name each once.")
    return paths


def _arm(name: str, paths: Sequence[Path]) -> Arm:
    runs, configs = [], set()
    for path in paths:
        if path.is_dir() and not (path / METRICS).exists():
            raise UserError(f"{path} holds no finished run: name a folder with {METRICS}, or a COCO results file.")
        record = read_record(path) if path.is_dir() else None
        results = str(path / RESULTS if path.is_dir() else path)
        runs.append(Run(record.seed, results, str(path / HISTORY)) if record else Run(None, results))
        configs.add(record.config if record else None)
    if all(run.seed is not None for run in runs):
        runs.sort(key=lambda run: run.seed or 0)
        if len({run.seed for run in runs}) < len(runs):
            raise UserError(
                f"Two {name.lower()} runs have the same seed, which hides the variation between seeds: "
                "train each with a --seed of its own."
            )
    return Arm(name, None, tuple(runs), configs.pop() if len(configs) == 1 else None)


def _validation_data(spec: DataSpec, paths: Sequence[Path]) -> tuple[Source, tuple[str, ...] | None]:
    """What `spec` names, or else the annotations and classes on which the work folders were scored."""
    if spec.folder or spec.val_annotations:
        return find_split(spec, "val"), None
    stored = [read_stored(path / METRICS) for path in paths if path.is_dir()]
    if len({metrics["annotations"] for metrics in stored}) != 1:
        raise UserError("These runs do not name one ground truth: pass --data DIR or --val-annotations FILE.")
    source = Source(Path(stored[0]["annotations"]), spec.val_images)
    return source, tuple(next(iter(stored[0]["per_class"].values())))


def _shared_iou_types(arms: Sequence[Arm], dataset: Dataset) -> tuple[IouType, ...]:
    boxes = masks = True
    for run in (run for arm in arms for run in arm.runs):
        results = read_results(Path(run.results), dataset, masks=True)
        boxes &= not results.sized_by_masks
        masks &= results.masks is not None
    return ("bbox",) if not masks else ("bbox", "segm") if boxes else ("segm",)


def describe_finished(baseline: Sequence[str], candidate: Sequence[str], spec: DataSpec) -> tuple[Comparison, Dataset]:
    """Runs are paired by seed where their folders tell it, and otherwise in the order given."""
    sides = _expand(baseline, "--baseline"), _expand(candidate, "--candidate")
    if len(sides[0]) != len(sides[1]):
        raise UserError(
            f"Runs are compared in pairs, but --baseline names {len(sides[0])} and --candidate {len(sides[1])}: "
            "give as many of each."
        )
    arms = _arm("Baseline", sides[0]), _arm("Candidate", sides[1])
    source, classes = _validation_data(spec, [*sides[0], *sides[1]])
    pictures = bool(spec.folder or spec.val_images)
    dataset = read_dataset(source, classes=classes, check_images=pictures)
    iou_types = _shared_iou_types(arms, dataset)
    if "segm" in iou_types:
        dataset = read_dataset(source, classes=classes, masks=True, check_images=pictures)
    images = str(source.images.resolve()) if source.images else None
    comparison = Comparison(
        title=f"Candidate against baseline on {source.annotations.name}",
        validation=Validation(
            str(source.annotations.resolve()), images, dataset.classes, fingerprint(dataset) if pictures else None
        ),
        iou_types=iou_types,
        arms=arms,
        contrasts=(Contrast("Results", 0, 1),),
        facts={"ciou-plugin": version("ciou-plugin")},
    )
    return comparison, dataset
