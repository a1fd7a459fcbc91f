"""Writing a detector as one ONNX file, which is kept only if it finds what its host finds."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ciou_plugin.data.images import read_image
from ciou_plugin.data.records import Image
from ciou_plugin.engine.data import data_spec, load_val, names_val
from ciou_plugin.engine.detect import image_files
from ciou_plugin.engine.detector import Detector, as_detector
from ciou_plugin.engine.export_check import Agreement, check_images, compare
from ciou_plugin.engine.onnx_detector import OUTPUTS, OnnxPredictor, require
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.matches import detection_cap
from ciou_plugin.files import check_writable, replacing
from ciou_plugin.hosts.config import Config, PathLike
from ciou_plugin.hosts.detector import DetectorSettings
from ciou_plugin.hosts.export import refusal
from ciou_plugin.hosts.predictor import Predictor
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
    detector: Detector | Config | PathLike,
    output: PathLike,
    images: Sequence[PathLike] | None = None,
    *,
    data: PathLike | None = None,
    split: str = "val",
    val_annotations: PathLike | None = None,
    val_images: PathLike | None = None,
    force: bool = False,
    **loading: Any,
) -> Exported:
    """Write a detector as one ONNX file, with its resizing and its NMS, if that finds what the host finds.

    Args:
        detector: A `Detector`, or what `load` takes, with its keywords in `loading`.
        output: The file to write. `force` replaces one that exists.
        images: Images or folders to check it on. By default those of the data, or generated ones.
        data, split, val_annotations, val_images: As in `evaluate`, whose classes and cap the file then has.

    >>> export(detector, "model.onnx")
    """
    path, spec = Path(output), data_spec(data, val_annotations=val_annotations, val_images=val_images)
    _check_destination(path, force)
    require("onnx")
    require("onnxruntime")
    detector = as_detector(detector, **loading)
    if (config := detector.config) is None:
        raise UserError(f"{detector.checkpoint} is exported already: give a config and its checkpoint.")
    if config.detector.final is None:
        raise refusal(config.detector.no_nms)
    detector = replace(
        detector, device="cpu"
    )  # a model of its own, and a GPU rounds more coarsely than the check allows
    detector.announce()
    own = list(map(read_image, image_files([Path(each) for each in images or ()])))
    if names_val(spec) or spec.val_images or split != "val":
        val = load_val(config, spec, split, unlabelled=True)
        detector, own = detector.for_data(val.classes, detection_cap(val)), own or list(val.images)
    elif not own:
        with suppress(UserError):  # the config's data need not be on this machine
            own = list(load_val(config, spec, unlabelled=True).images)
    config = detector.config or config
    contents = export_predictor(config, detector.predictor)

    with tempfile.TemporaryDirectory() as scratch:
        own, exported = check_images(own, Path(scratch)), OnnxPredictor(contents)
        checks = [compare(detector.predictor, exported, own, config.detector.score_threshold)]
        if checks[0].boxes < ENOUGH_BOXES:
            checks.append(_check_with_lower_threshold(detector, config, own))
    if not any(check.boxes for check in checks):
        raise UserError(
            "The export cannot be checked, as the detector finds no box even with no score threshold: "
            "name some images with objects, or give a checkpoint that works."
        )
    with replacing(path) as draft:
        draft.write_bytes(contents)
    return Exported(path, detector.classes, OUTPUTS[: 2 + len(exported.iou_types)], config.detector, tuple(checks))


def _check_destination(output: Path, force: bool) -> None:
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UserError(f"`output` is {output}: name a file that ends in .onnx.")
    if output.exists() and not force:
        raise UserError(f"{output} exists: choose another name, or add `force` to replace it.")
    check_writable(output)


def _check_with_lower_threshold(detector: Detector, config: Config, images: Sequence[Image]) -> Agreement:
    """Two empty lists agree whatever the graph does. So a copy that differs in the threshold alone is checked too."""
    for lowered in _with_lower_thresholds(config):
        predictor = replace(detector, config=lowered).predictor
        if sum(len(found.scores) for found in predictor.predict(images[:1])) >= ENOUGH_BOXES:
            break
    threshold = lowered.detector.score_threshold
    note(f"The detector finds little in these images, so a copy with the threshold {threshold:g} is checked too.")
    return compare(predictor, OnnxPredictor(export_predictor(lowered, predictor)), images, threshold)


def _with_lower_thresholds(config: Config) -> Iterator[Config]:
    settings = config.detector
    if settings.final and settings.final.ours and settings.min_score is not None:
        config = config.swapped(nms=settings.final.ours.without_cuts())
    present = max(settings.score_threshold or 0, settings.min_score or 0)
    for threshold in LOWER_THRESHOLDS:
        if threshold < present or threshold == 0:
            yield config.swapped(score_threshold=threshold)


def export_predictor(config: Config, predictor: Predictor) -> bytes:
    """The file's contents, not yet checked. The model is left on the CPU."""
    from ciou_plugin.engine.export_graph import to_onnx  # torch comes after the host, and after quick refusals

    return to_onnx(config.traceable(predictor.model), {"classes": predictor.classes, **summary(config.detector)})


def summary(settings: DetectorSettings) -> dict[str, Any]:
    """What the file does after its network. The NMS is given as the keywords of `cluster_nms`."""
    site = settings.final
    assert site is not None
    nms = site.ours.changed() if site.ours else {"criterion": "iou", "iou_threshold": site.stock_threshold}
    return {"nms": nms, "score_threshold": settings.score_threshold, "max_detections": settings.cap}
