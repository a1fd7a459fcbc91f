"""Reports that need no training: on work folders, on COCO results files, and on finished comparisons."""

import glob
import os
import re
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import asdict, replace

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.fingerprints import FINGERPRINT_MARK, fingerprint_matches
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import IouType, Source
from ciou_plugin.engine import folders
from ciou_plugin.engine.workdir import METRICS, RESULTS, read_record
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import FILE_NAME, Comparison, Contrast, RunFiles, Scoring, Setup, Validation
from ciou_plugin.evaluation.findings import Findings, Overview, analyse
from ciou_plugin.experiments.compare.plan import short_names
from ciou_plugin.experiments.compare.rows import divergence_in
from ciou_plugin.files import check_writable, read_stored, write_stored
from ciou_plugin.hosts.training import HISTORY
from ciou_plugin.progress import note
from ciou_plugin.reporting.comparison.page import PAPER_TABLE, write_overview, write_report

# The lines of a stored config in which the runs of one model may differ.
_OF_ONE_RUN = re.compile(r"([\w.]*\.)?(seed|output_dir|experiment_name)\b", re.IGNORECASE)


class _Finished:
    """A results file, or a work folder. One of training has a `record`, and one that was scored has `metrics`."""

    def __init__(self, path: Path) -> None:
        self.path, self.record, self.diverged = path, read_record(path), divergence_in(path)
        self.seed = self.record.seed if self.record else None
        is_scored = path.is_dir() and not self.diverged
        if is_scored and not (path / METRICS).exists():
            raise UserError(f"{path} holds no finished run: name a folder with {METRICS}, or a COCO results file.")
        self.metrics = read_stored(path / METRICS) if is_scored else None


def _rows(keyword: str, values: list[str]) -> dict[str, list[Path]]:
    """Each value is RUN or NAME=RUN. Runs under one name are one row."""
    rows: dict[str, list[Path]] = {}
    for value in values:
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


def _check_one_model(name: str, runs: list[_Finished]) -> None:
    trained = [(run.path, run.record) for run in runs if run.record]
    if len({record.seed for _, record in trained}) < len(trained):
        raise UserError(
            f"Two runs of {name} have the same seed, which hides the variation between seeds: "
            "train each with a `seed` of its own."
        )
    for (first_path, first), (path, record) in pairwise(trained):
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
    for runs in rows.values():
        if all(run.record for run in runs):
            runs.sort(key=lambda run: run.seed or 0)
    seeds = [{run.seed for run in runs} for runs in rows.values()]
    known = None not in set.union(*seeds)
    if known and (shared := set.intersection(*seeds)):
        remarks = [
            f"{name} has runs with no partner in every row, which are left out: seed {', '.join(map(str, spare))}."
            for name, runs in rows.items()
            if (spare := [run.seed for run in runs if run.seed not in shared])
        ]
        return {name: [run for run in runs if run.seed in shared] for name, runs in rows.items()}, remarks
    if len({len(runs) for runs in rows.values()}) > 1:
        counts = ", ".join(f"{name} has {len(runs)}" for name, runs in rows.items())
        raise UserError(f"Runs with no seeds in common are paired in order, but {counts}: give as many of each.")
    return rows, ["The rows have no seed in common, so their runs are paired in order."] * known


def _setup(name: str, found: list[_Finished], dataset: Dataset) -> Setup:
    runs = []
    for run in found:
        results = str(run.path / RESULTS if run.metrics else run.path)
        history = str(run.path / HISTORY) if run.record else None
        foreign = Path(run.metrics["annotations"]) != dataset.path.resolve() if run.metrics else not run.diverged
        runs.append(RunFiles(run.seed, results, history, run.diverged, foreign))
    configs = [run.record.config if run.record else None for run in found]
    return Setup(name, None, tuple(runs), configs[0] if all(configs) else None)


def _shared_iou_types(setups: tuple[Setup, ...], dataset: Dataset, scoring: Scoring) -> tuple[IouType, ...]:
    boxes = masks = True
    for run in (run for setup in setups for run in setup.runs if not run.diverged):
        results = scoring.read(run, Path(), dataset, masks=True)
        boxes &= not results.sized_by_masks
        masks &= results.masks is not None
    return ("bbox",) if not masks else ("bbox", "segm") if boxes else ("segm",)


def compare_finished(
    baseline: list[str], candidate: list[str], spec: DataSpec, split: str, scoring: Scoring, folder: Path | None
) -> Findings:
    folders.check_folder(folder or folders.WORK_DIRS)
    first, later = _rows("baseline", baseline), _rows("candidate", candidate)
    if len(first) != 1 or not later:
        raise UserError("Finished runs need one baseline and a candidate: give `baseline` one name, and `candidate`.")
    for name in first.keys() & later:
        raise UserError(f"{name} names both the baseline and a candidate: give each row a name of its own.")
    rows = {name: list(map(_Finished, paths)) for name, paths in (first | later).items()}
    for name, runs in rows.items():
        _check_one_model(name, runs)
    rows, remarks = _pair(rows)
    if spec.names_val or split != "val":
        source, classes = find_split(spec, split), None
    else:  # the annotations and classes on which the work folders were scored
        stored = [run.metrics for runs in rows.values() for run in runs if run.metrics]
        if len({metrics["annotations"] for metrics in stored}) != 1:
            raise UserError("These runs do not name one ground truth: pass `data` or `val_annotations`.")
        source = spec.source(Path(stored[0]["annotations"]), spec.val_images)
        classes = tuple(next(iter(stored[0]["per_class"].values())))
    pictures = bool(spec.folder or spec.val_images)
    dataset = read_dataset(source, classes=classes, check_images=pictures)
    setups = tuple(_setup(name, runs, dataset) for name, runs in rows.items())
    iou_types = _shared_iou_types(setups, dataset, scoring)
    if "segm" in iou_types:
        dataset = read_dataset(source, classes=classes, masks=True, check_images=pictures)
    others = setups[1].name if len(setups) == 2 else f"{len(setups) - 1} models"
    comparison = Comparison(
        title=f"{others} against {setups[0].name} on {source.annotations.name}",
        validation=Validation.of(dataset, source.images, pictures),
        iou_types=iou_types,
        setups=setups,
        contrasts=tuple(Contrast("Results", 0, at) for at in range(1, len(setups))),
        facts={"ciou-plugin": version("ciou-plugin")},
        scoring=scoring,
        remarks=tuple(remarks),
    )
    folder = folder or folders.create_new(folders.WORK_DIRS / "compare")
    with folders.claiming(folder):
        return report(analyse(comparison, folder, dataset))


def report_again(names: list[str], folder: Path | None, scoring: Scoring) -> Findings | Overview:
    """The report of one finished comparison, in its own folder, or the overview of several, in `folder`."""
    if len(names) == 1:
        check_writable(own := Path(names[0]))
        Comparison.read(own)  # no other folder is marked as ours
        (own / folders.MARK).touch()  # a copy may have left hidden files behind
        with folders.claiming(own):
            return report(_reopened(own, scoring))
    folders.check_folder(folder or folders.WORK_DIRS)
    if folder and (folder / FILE_NAME).exists():
        raise UserError(f"{folder} holds the report of one comparison: choose another `work_dir`.")
    found = {name: _reopened(Path(each), scoring) for name, each in zip(short_names(names), names, strict=True)}
    overview = Overview(folder or folders.create_new(folders.WORK_DIRS / "overview"), found)
    with folders.claiming(overview.folder):
        write_overview(found, overview.folder)
    return overview


def _reopened(folder: Path, scoring: Scoring) -> Findings:
    """What is set in `scoring` replaces what the comparison was made with."""
    comparison = Comparison.read(folder)
    changed = {name: value for name, value in asdict(scoring).items() if value is not None and value is not False}
    scoring = replace(comparison.scoring, **changed)
    comparison = replace(comparison, scoring=scoring)
    stored, masks = comparison.validation, "segm" in comparison.iou_types
    images = Path(stored.images) if stored.images else None
    source = Source(Path(stored.annotations), images, group_pattern=scoring.group_pattern, max_dets=scoring.max_dets)
    dataset = read_dataset(source, classes=stored.classes, masks=masks, check_images=bool(stored.fingerprint))
    if stored.fingerprint and not fingerprint_matches(stored.fingerprint, dataset):
        raise UserError(
            f"{stored.annotations} or its images have changed since the runs in {folder} were scored: "
            "restore them, or repeat the command that made the comparison."
        )
    return analyse(comparison, folder, dataset)


def report(findings: Findings) -> Findings:
    """Store the comparison and write its report. That of another comparison is moved aside."""
    comparison, folder = findings.comparison, findings.folder
    if (folder / FILE_NAME).exists() and Comparison.read(folder) != comparison:
        earlier = folders.create_new(folder / "earlier" / "report")
        for path in (*folder.glob("report.*"), *folder.glob(PAPER_TABLE), folder / FILE_NAME):
            path.rename(earlier / path.name)
        note(f"This folder's last report was of another comparison, and is now in {earlier}")
    if not (folder / FILE_NAME).exists():
        write_stored(folder / FILE_NAME, to_builtins(comparison))
    write_report(findings)
    return findings
