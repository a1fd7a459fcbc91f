"""The three ways to a report: train and compare, compare finished runs, or rebuild from a comparison's folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from ciou_plugin.data.dataset import Dataset, read_dataset, with_groups
from ciou_plugin.data.fingerprints import fingerprint, fingerprint_matches
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import Source
from ciou_plugin.engine import folders, jobs, processes
from ciou_plugin.engine.devices import device_in_words
from ciou_plugin.engine.folders import create_new
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import (
    FILE_NAME,
    Comparison,
    Scoring,
    read_comparison,
    validation_of,
    write_comparison,
)
from ciou_plugin.evaluation.findings import Findings, analyse
from ciou_plugin.experiments.compare import workers
from ciou_plugin.experiments.compare.finished import describe_finished
from ciou_plugin.experiments.compare.plan import Design, make_plan
from ciou_plugin.experiments.compare.tasks import Task, arms_of, model_tasks
from ciou_plugin.experiments.compare.user_code import Sources
from ciou_plugin.hosts.protocol import Description, Job
from ciou_plugin.progress import note
from ciou_plugin.reporting.comparison.page import PAPER_TABLE, write_report

Splits = tuple[Dataset, Dataset]


def train_and_compare(
    configs: Sequence[Job],
    spec: DataSpec,
    design: Design,
    folder: Path | None,
    at_once: int | None = None,
    scoring: Scoring | None = None,
) -> Findings:
    if processes.find_launcher() == "pytorch":
        raise UserError("ciou compare starts its own processes, one for each run: start it without torchrun.")
    folder, scoring = folder or jobs.WORK_DIRS / f"compare_{Path(configs[0].config).stem}", scoring or Scoring()
    folders.check_folder(folder)
    plan = make_plan(configs, design)
    abouts = [plan.about[model.job] for model in plan.models]
    for line in (*abouts[1].changes, *plan.remarks, f"Running on {device_in_words(abouts[0].device)}."):
        note(line)
    splits = _load_splits(configs, spec)
    val = splits[configs[0].config][1]
    with_groups(val, scoring.group_pattern)  # a faulty pattern is refused before the training

    sources, rows, facts = Sources(), [], {}
    for model in plan.models:
        own = _facts(plan.about[model.job], splits[model.job.config], design)
        rows.append(model_tasks(model, plan.about, design.seeds, splits[model.job.config], own, sources))
        facts[model.title] = {**own, **rows[-1][0].inputs}
    order = [job.config for job in configs]
    tasks = sorted((task for row in rows for task in row), key=lambda t: (order.index(t.model.job.config), t.seed))

    own_val = None if spec.folder or spec.val_annotations else abouts[0].val
    images = spec.val_images or (own_val or find_split(spec, "val")).images
    with folders.claiming(folder):
        workers.run_tasks(tasks, folder, design, at_once)
        _refuse_if_all_diverged(tasks, folder)
        comparison = Comparison(
            title=plan.title + (f" on {spec.folder.resolve().name}" if spec.folder else ""),
            validation=validation_of(val, images),
            iou_types=tuple(each for each in abouts[0].iou_types if all(each in about.iou_types for about in abouts)),
            arms=tuple(arm for row in rows for arm in arms_of(row, folder)),
            contrasts=tuple(plan.contrasts),
            facts=_merged(facts),
            scoring=scoring,
            remarks=tuple(plan.remarks),
        )
        return _report(comparison, folder, val)


def _load_splits(configs: Sequence[Job], spec: DataSpec) -> dict[str, Splits]:
    """Each config's data. They may train on different data, but are judged on the same."""
    loaded: dict[tuple, Splits] = {}
    splits = {}
    for job in configs:
        about = jobs.describe(job)
        key = (about.train, about.val, about.classes, about.iou_types, about.trains_on_masks)
        if key not in loaded:
            loaded[key] = jobs.load_splits(job, spec)
        splits[job.config] = loaded[key]
        first, own = splits[configs[0].config], loaded[key]
        if (own[1].path.resolve(), own[1].classes) != (first[1].path.resolve(), first[1].classes):
            raise UserError(
                f"{Path(configs[0].config).name} and {Path(job.config).name} are validated on different data or "
                "classes, so that their AP cannot be compared: pass --data DIR for all of them."
            )
    return splits


def _facts(about: Description, splits: Splits, design: Design) -> dict[str, str]:
    """What fixes a run's result beside its config and what that names."""
    return {
        "Training data": fingerprint(splits[0]),
        "Validation data": fingerprint(splits[1]),
        "Device": "GPU" if about.device.startswith("cuda") else about.device.upper(),
        "Threads for each run": str(design.threads),
        "Mixed precision": "yes" if design.amp else "no",
        "ciou-plugin": version("ciou-plugin"),
        **about.versions,
    }


def _merged(facts: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Those that all rows share stand once, and the others under each row's title."""
    return {
        name if all(other.get(name) == value for other in facts.values()) else f"{name} ({title})": value
        for title, own in facts.items()
        for name, value in own.items()
    }


def _refuse_if_all_diverged(tasks: Sequence[Task], folder: Path) -> None:
    if all(task.divergence(folder) for task in tasks):
        raise UserError(f"Every run diverged. {tasks[0].title}: {tasks[0].divergence(folder)}")


def compare_finished(
    baseline: Sequence[str],
    candidate: Sequence[str],
    spec: DataSpec,
    folder: Path | None,
    scoring: Scoring | None = None,
) -> Findings:
    folders.check_folder(folder or jobs.WORK_DIRS)
    comparison, dataset = describe_finished(baseline, candidate, spec, scoring or Scoring())
    with_groups(dataset, comparison.scoring.group_pattern)
    folder = folder or create_new(jobs.WORK_DIRS / "compare")
    with folders.claiming(folder):
        return _report(comparison, folder, dataset)


def rebuild(folder: Path, **scoring: Any) -> Findings:
    """`scoring` holds those fields of `Scoring` that are to change."""
    comparison = read_comparison(folder)
    folders.check_writable(folder)
    comparison = msgspec.structs.replace(comparison, scoring=msgspec.structs.replace(comparison.scoring, **scoring))
    stored = comparison.validation
    dataset = read_dataset(
        Source(Path(stored.annotations), Path(stored.images) if stored.images else None),
        classes=stored.classes,
        masks="segm" in comparison.iou_types,
        check_images=stored.fingerprint is not None,
        digests=stored.fingerprint is not None,
    )
    if stored.fingerprint is not None and not fingerprint_matches(stored.fingerprint, dataset):
        raise UserError(
            f"{stored.annotations} or its images have changed since the runs in {folder} were scored: "
            "restore them, or repeat the command that made the comparison."
        )
    (folder / folders.MARK).touch()  # a copy may have left hidden files behind
    with folders.claiming(folder):
        return _report(comparison, folder, dataset)


def _report(comparison: Comparison, folder: Path, dataset: Dataset) -> Findings:
    findings = analyse(comparison, folder, with_groups(dataset, comparison.scoring.group_pattern))
    if (folder / FILE_NAME).exists() and read_comparison(folder) != comparison:
        earlier = create_new(folder / "earlier" / "report")
        for path in (*folder.glob("report.*"), *folder.glob(PAPER_TABLE), folder / FILE_NAME):
            path.rename(earlier / path.name)
        note(f"This folder's last report was of another comparison, and is now in {earlier}")
    if not (folder / FILE_NAME).exists():
        write_comparison(comparison, folder)
    write_report(findings)
    return findings
