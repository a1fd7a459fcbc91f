"""A comparison of runs that were made elsewhere: work folders of `ciou train` or `ciou test`, or COCO results files."""

import glob
import os
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.fingerprints import FINGERPRINT_MARK
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import IouType, Source
from ciou_plugin.engine.workdir import HISTORY, METRICS, RESULTS, RunRecord, read_record
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import Comparison, Contrast, RunFiles, Scoring, Setup, validation_of
from ciou_plugin.experiments.compare.tasks import divergence_in
from ciou_plugin.files import read_stored
from ciou_plugin.hosts.config import PathLike

# The lines of a stored config in which the runs of one model may differ.
_OF_ONE_RUN = re.compile(r"([\w.]*\.)?(seed|output_dir|experiment_name)\b", re.IGNORECASE)


class _Finished(NamedTuple):
    path: Path
    record: RunRecord | None  # of a training folder
    metrics: dict | None  # of a work folder
    diverged: str | None = None

    @property
    def seed(self) -> int | None:
        return self.record.seed if self.record else None


def _rows(keyword: str, values: Sequence[PathLike]) -> dict[str, list[Path]]:
    """Each value is RUN or NAME=RUN. Runs under one name are one row."""
    rows: dict[str, list[Path]] = {}
    for value in map(str, values):
        name, pattern = keyword.capitalize(), value
        if "=" in value[1:] and not _matching(value):
            name, _, pattern = value.partition("=")
        if not (paths := _matching(pattern)):
            raise UserError(f"There is no {pattern}: give `{keyword}` a work folder or a COCO results file.")
        rows[name] = row = rows.get(name, []) + paths
        if len(set(row)) < len(row):
            raise UserError(f"`{keyword}` names one run twice, which would pass for two seeds: name each once.")
    return rows


def _matching(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)  # noqa: PTH111  (no shell does it after NAME=)
    found = [pattern] if pattern and Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207  (it may be absolute)
    return [Path(each).resolve() for each in found]


def _open(path: Path) -> _Finished:
    if not path.is_dir():
        return _Finished(path, None, None)
    if reason := divergence_in(path):
        return _Finished(path, read_record(path), None, reason)
    if not (path / METRICS).exists():
        raise UserError(f"{path} holds no finished run: name a folder with {METRICS}, or a COCO results file.")
    return _Finished(path, read_record(path), read_stored(path / METRICS))


def _check_one_model(name: str, runs: Sequence[_Finished]) -> None:
    trained = [(run.path, run.record) for run in runs if run.record]
    if len({record.seed for _, record in trained}) < len(trained):
        raise UserError(
            f"Two runs of {name} have the same seed, which hides the variation between seeds: "
            "train each with a `seed` of its own."
        )
    for path, record in trained[1:]:
        first_path, first = trained[0]
        lines = set(first.config.splitlines()) ^ set(record.config.splitlines())
        causes = [f"their configs differ at {line.strip()}" for line in sorted(lines) if not _OF_ONE_RUN.match(line)]
        comparable = first.data.startswith(FINGERPRINT_MARK) == record.data.startswith(FINGERPRINT_MARK)
        causes += ["their data differ"] * (comparable and first.data != record.data)
        causes += ["one has `amp`"] * (first.amp != record.amp)
        if causes:
            raise UserError(
                f"{first_path} and {path} are not seeds of one model, as {causes[0]}: "
                "give each model a row of its own, as NAME=RUN in `candidate`."
            )


def _pair(rows: dict[str, list[_Finished]]) -> tuple[dict[str, list[_Finished]], list[str]]:
    """By seed where the folders tell it, and otherwise in the order given. The remarks say what did not fit."""
    seeds = {name: {run.seed for run in runs} for name, runs in rows.items()}
    known = {name: own for name, own in seeds.items() if None not in own}
    rows = {name: sorted(runs, key=lambda run: run.seed or 0) if name in known else runs for name, runs in rows.items()}
    if len(known) == len(rows) and (shared := set.intersection(*known.values())):
        remarks = [
            f"{name} has runs with no partner in every row, which are left out: seed {', '.join(map(str, spare))}."
            for name, runs in rows.items()
            if (spare := [run.seed for run in runs if run.seed not in shared])
        ]
        return {name: [run for run in runs if run.seed in shared] for name, runs in rows.items()}, remarks
    if len({len(runs) for runs in rows.values()}) > 1:
        counts = ", ".join(f"{name} has {len(runs)}" for name, runs in rows.items())
        raise UserError(f"Runs with no seeds in common are paired in order, but {counts}: give as many of each.")
    return rows, ["The rows have no seed in common, so their runs are paired in order."] * (len(known) == len(rows))


def _validation_data(spec: DataSpec, split: str, runs: Sequence[_Finished]) -> tuple[Source, tuple[str, ...] | None]:
    """What `spec` names, or else the annotations and classes on which the work folders were scored."""
    if spec.names_val or split != "val":
        return find_split(spec, split), None
    stored = [run.metrics for run in runs if run.metrics]
    if len({metrics["annotations"] for metrics in stored}) != 1:
        raise UserError("These runs do not name one ground truth: pass `data` or `val_annotations`.")
    source = Source(Path(stored[0]["annotations"]), spec.val_images, group_pattern=spec.group_pattern)
    return source, tuple(next(iter(stored[0]["per_class"].values())))


def _setup(name: str, found: Sequence[_Finished], dataset: Dataset) -> Setup:
    runs = [
        RunFiles(
            run.seed,
            str(run.path / RESULTS if run.metrics else run.path),
            str(run.path / HISTORY) if run.record else None,
            run.diverged,
            foreign=Path(run.metrics["annotations"]) != dataset.path.resolve() if run.metrics else not run.diverged,
        )
        for run in found
    ]
    configs = [run.record.config if run.record else None for run in found]
    return Setup(name, None, tuple(runs), configs[0] if all(configs) else None)


def _shared_iou_types(setups: Sequence[Setup], dataset: Dataset, scoring: Scoring) -> tuple[IouType, ...]:
    boxes = masks = True
    for run in (run for setup in setups for run in setup.runs if not run.diverged):
        results = scoring.read(run, Path(), dataset, masks=True)
        boxes &= not results.sized_by_masks
        masks &= results.masks is not None
    return ("bbox",) if not masks else ("bbox", "segm") if boxes else ("segm",)


def describe_finished(
    baseline: Sequence[PathLike], candidate: Sequence[PathLike], spec: DataSpec, scoring: Scoring, split: str
) -> tuple[Comparison, Dataset]:
    first, later = _rows("baseline", baseline), _rows("candidate", candidate)
    if len(first) != 1 or not later:
        raise UserError("Finished runs need one baseline and a candidate: give `baseline` one name, and `candidate`.")
    for name in first.keys() & later:
        raise UserError(f"{name} names both the baseline and a candidate: give each row a name of its own.")
    rows = {name: list(map(_open, paths)) for name, paths in (first | later).items()}
    for name, runs in rows.items():
        _check_one_model(name, runs)
    rows, remarks = _pair(rows)
    source, classes = _validation_data(spec, split, [run for runs in rows.values() for run in runs])
    pictures = bool(spec.folder or spec.val_images)
    dataset = read_dataset(source, classes=classes, check_images=pictures)
    setups = tuple(_setup(name, runs, dataset) for name, runs in rows.items())
    iou_types = _shared_iou_types(setups, dataset, scoring)
    if "segm" in iou_types:
        dataset = read_dataset(source, classes=classes, masks=True, check_images=pictures)
    others = setups[1].name if len(setups) == 2 else f"{len(setups) - 1} models"
    comparison = Comparison(
        title=f"{others} against {setups[0].name} on {source.annotations.name}",
        validation=validation_of(dataset, source.images, pictures),
        iou_types=iou_types,
        setups=setups,
        contrasts=tuple(Contrast("Results", 0, at) for at in range(1, len(setups))),
        facts={"ciou-plugin": version("ciou-plugin")},
        scoring=scoring,
        remarks=tuple(remarks),
    )
    return comparison, dataset
