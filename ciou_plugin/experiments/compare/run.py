"""The three ways to a report: train and compare, compare finished runs, or rebuild from a comparison's folder."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ciou_plugin.data.dataset import Dataset, fingerprint, read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import Source
from ciou_plugin.engine import folders, jobs, processes
from ciou_plugin.engine.folders import create_new
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import FILE_NAME, Comparison, Validation, read_comparison, write_comparison
from ciou_plugin.evaluation.findings import Findings, analyse
from ciou_plugin.experiments.compare import plan, workers
from ciou_plugin.experiments.compare.finished import describe_finished
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.progress import note
from ciou_plugin.reporting.comparison.page import write_report


def train_and_compare(
    job: Job, spec: DataSpec, design: plan.Design, folder: Path | None, at_once: int | None = None
) -> Findings:
    if processes.find_launcher() == "pytorch":
        raise UserError("ciou compare starts its own processes, one for each run: start it without torchrun.")
    folder = folder or jobs.WORK_DIRS / f"compare_{Path(job.config).stem}"
    models = plan.choose_models(job, design)
    about = jobs.describe(models[1].stock)
    for change in about.changes:
        note(change)
    train, val = splits = jobs.load_splits(job, spec)
    facts = {
        "Training data": fingerprint(train),
        "Validation data": fingerprint(val),
        **plan.weights_named_in(about.text),
        "Device": "GPU" if workers.visible_gpus() else "CPU",
        "Threads for each run": str(design.threads),
        "Mixed precision": "yes" if design.amp else "no",
        "ciou-plugin": version("ciou-plugin"),
        **about.versions,
    }
    tasks = plan.choose_tasks(models, design.seeds, facts)
    arms, contrasts = plan.arms_and_contrasts(models, tasks)
    source = about.val if spec == DataSpec() and about.val else find_split(spec, "val")
    images = str(source.images.resolve()) if source.images else None
    data = f" on {spec.folder.resolve().name}" if spec.folder else ""
    comparison = Comparison(
        title=f"CIoU against GIoU: {Path(job.config).stem}{data}",
        validation=Validation(str(val.path.resolve()), images, val.classes, facts["Validation data"]),
        iou_types=about.iou_types,
        arms=tuple(arms),
        contrasts=tuple(contrasts),
        facts=facts,
    )
    with folders.claiming(folder):
        workers.run_tasks(tasks, splits, folder, design, at_once)
        return _report(comparison, folder, val)


def compare_finished(
    baseline: Sequence[str], candidate: Sequence[str], spec: DataSpec, folder: Path | None
) -> Findings:
    comparison, dataset = describe_finished(baseline, candidate, spec)
    folder = folder or create_new(jobs.WORK_DIRS / "compare")
    with folders.claiming(folder):
        return _report(comparison, folder, dataset)


def rebuild(folder: Path) -> Findings:
    comparison = read_comparison(folder)
    stored = comparison.validation
    dataset = read_dataset(
        Source(Path(stored.annotations), Path(stored.images) if stored.images else None),
        classes=stored.classes,
        masks="segm" in comparison.iou_types,
        check_images=stored.fingerprint is not None,
    )
    if stored.fingerprint is not None and fingerprint(dataset) != stored.fingerprint:
        raise UserError(
            f"{stored.annotations} or its images have changed since the runs in {folder} were scored: "
            "restore them, or repeat the command that made the comparison."
        )
    (folder / folders.MARK).touch()  # a copy may have left hidden files behind
    with folders.claiming(folder):
        return _report(comparison, folder, dataset)


def _report(comparison: Comparison, folder: Path, dataset: Dataset) -> Findings:
    if (folder / FILE_NAME).exists() and read_comparison(folder) != comparison:
        earlier = create_new(folder / "earlier" / "report")
        for path in (*folder.glob("report.*"), folder / FILE_NAME):
            path.rename(earlier / path.name)
        note(f"This folder's last report was of another comparison, and is now in {earlier}")
    write_comparison(comparison, folder)
    findings = analyse(comparison, folder, dataset)
    write_report(findings)
    return findings
