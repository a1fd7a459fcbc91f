"""Writing a detector as one ONNX file, which is kept only if it finds what its host finds."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ciou_plugin.data.images import read_image
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.data.records import Image
from ciou_plugin.engine import jobs
from ciou_plugin.engine.detect import image_files
from ciou_plugin.engine.export_check import Agreement, check_images, compare
from ciou_plugin.engine.folders import check_writable
from ciou_plugin.engine.onnx_detector import OUTPUTS, OnnxDetector, require
from ciou_plugin.errors import UserError
from ciou_plugin.files import replacing
from ciou_plugin.hosts.detector import DetectorSettings
from ciou_plugin.hosts.discovery import open_host
from ciou_plugin.hosts.export import refusal
from ciou_plugin.hosts.protocol import Detector, Job
from ciou_plugin.progress import note

ENOUGH_BOXES = 5  # for the check to mean something
LOWER_THRESHOLDS = (1e-2, 1e-3, 1e-4, 1e-6, 0.0)


@dataclass(frozen=True)
class Exported:
    path: Path
    classes: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: DetectorSettings
    checks: tuple[Agreement, ...]  # the file's, and then that of a copy with a lower threshold if one was needed


def export(
    job: Job, weights: str | Path, output: Path, spec: DataSpec, paths: Sequence[Path] = (), force: bool = False
) -> Exported:
    """The file is checked on the images of `paths` or `spec`, or else on the config's own or on generated ones.

    With `spec`, the classes and the cap are those with which `ciou test` would score these data.
    """
    _check_destination(output, force)
    require("onnx")
    require("onnxruntime")
    if (settings := jobs.describe(job).detector).final is None:
        raise refusal(settings.no_nms)
    checkpoint, images, classes = jobs.find_checkpoint(job, weights), list(map(read_image, image_files(paths))), None
    if spec != DataSpec():
        val = jobs.load_val(job, spec, unlabelled=True)
        job, images, classes = jobs.with_cap(job, val), images or list(val.images), val.classes
    elif not images:
        with suppress(UserError):  # the config's data need not be on this machine
            images = list(jobs.load_val(job, spec, unlabelled=True).images)
    jobs.announce(job)
    settings = jobs.describe(job).detector
    detector = jobs.load_detector(job, checkpoint, classes)
    contents = export_detector(job, detector)

    with tempfile.TemporaryDirectory() as scratch:
        images = check_images(images, Path(scratch))
        exported = OnnxDetector(contents)
        checks = [compare(detector, exported, images, settings.score_threshold)]
        if checks[0].boxes < ENOUGH_BOXES:
            checks.append(_check_with_lower_threshold(job, checkpoint, classes, images))
    if not any(check.boxes for check in checks):
        raise UserError(
            "The export cannot be checked, as the detector finds no box even with no score threshold: "
            "name some images with objects, or give a checkpoint that works."
        )
    with replacing(output) as draft:
        draft.write_bytes(contents)
    return Exported(output, detector.classes, OUTPUTS[: 2 + len(exported.iou_types)], settings, tuple(checks))


def _check_destination(output: Path, force: bool) -> None:
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UserError(f"-o is {output}: name a file that ends in .onnx.")
    if output.exists() and not force:
        raise UserError(f"{output} exists: give -o another name, or add --force to replace it.")
    check_writable(output)


def _check_with_lower_threshold(
    job: Job, checkpoint: Path, classes: Sequence[str] | None, images: Sequence[Image]
) -> Agreement:
    """Two empty lists agree whatever the graph does. So a copy that differs in the threshold alone is checked too."""
    for lowered in _with_lower_thresholds(job):
        detector = jobs.load_detector(lowered, checkpoint, classes)
        if sum(len(found.scores) for found in detector.predict(images[:1])) >= ENOUGH_BOXES:
            break
    threshold = lowered.swap.score_threshold
    note(f"The detector finds little in these images, so a copy with the threshold {threshold:g} is checked too.")
    return compare(detector, OnnxDetector(export_detector(lowered, detector)), images, threshold)


def _with_lower_thresholds(job: Job) -> Iterator[Job]:
    settings = jobs.describe(job).detector
    if settings.final and settings.final.ours and settings.min_score is not None:
        job = job.swapped(nms=replace(settings.final.ours, min_score=None))
    present = max(settings.score_threshold or 0, settings.min_score or 0)
    for threshold in LOWER_THRESHOLDS:
        if threshold < present or threshold == 0:
            yield job.swapped(score_threshold=threshold)


def export_detector(job: Job, detector: Detector) -> bytes:
    """The file's contents, not yet checked. The detector is left on the CPU."""
    from ciou_plugin.engine.export_graph import to_onnx  # torch comes after the host, and after quick refusals

    module = open_host(job.config).traceable(job, detector)
    return to_onnx(module, {"classes": detector.classes, **summary(jobs.describe(job).detector)})


def summary(settings: DetectorSettings) -> dict[str, Any]:
    """What the file does after its network. The NMS is given as the keywords of `cluster_nms`."""
    site = settings.final
    assert site is not None
    nms = site.ours.changed() if site.ours else {"criterion": "iou", "iou_threshold": site.stock_threshold}
    return {"nms": nms, "score_threshold": settings.score_threshold, "max_detections": settings.cap}
