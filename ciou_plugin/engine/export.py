"""Writing a detector as one ONNX file, which is kept only if it finds what its host finds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ciou_plugin.data.dataset import COCO_CAP
from ciou_plugin.engine.data import data_spec, load_val
from ciou_plugin.engine.detector import Detector, as_detector
from ciou_plugin.engine.frames import find_files, read_frames
from ciou_plugin.errors import UserError
from ciou_plugin.files import check_new_file, replacing
from ciou_plugin.hosts.config import Config, PathLike
from ciou_plugin.hosts.export import MOST_CANDIDATES, Agreement, refusal
from ciou_plugin.hosts.export.predictor import require
from ciou_plugin.hosts.predictor import Pixels
from ciou_plugin.ops.checks import check_counts
from ciou_plugin.progress import note

ENOUGH_BOXES = 5  # for the check to mean something
LOWER_THRESHOLDS = (1e-2, 1e-3, 1e-4, 1e-6, 0.0)
CHECKED_IMAGES, COUNTED_IMAGES = 3, 16  # on the latter, the candidates of a file with fixed shapes are counted
LONGEST_SIDE, LARGEST_BATCH = 4096, 64


class Exported(NamedTuple):
    path: Path
    outputs: tuple[str, ...]
    metadata: dict[str, Any]
    checks: tuple[Agreement, ...]  # the file's, and then that of a copy with a lower threshold if one was needed


def export(
    detector: Detector | Config | PathLike,
    output: PathLike,
    images: PathLike | Sequence[PathLike] | None = None,
    *,
    size: str | int | tuple[int, int] | None = None,
    batch: int | None = None,
    max_dets: int | None = None,
    data: PathLike | None = None,
    split: str = "val",
    val_annotations: PathLike | None = None,
    val_images: PathLike | None = None,
    force: bool = False,
    **loading: Any,
) -> Exported:
    """Write a detector as one ONNX file, with its NMS, if that finds what the host finds.

    Args:
        detector: A `Detector`, or what `load` takes, with its keywords in `loading`.
        output: The file to write. `force` replaces one that exists.
        images: Images or folders to check it on. By default those of the data, or generated ones.
        size: A width and a height, such as "640x480", for a file with fixed shapes. By default the file
            takes an image of any size, and resizes it.
        batch: With `size`, the number of images in one call. 1 by default.
        max_dets: With `size`, the rows for each image. By default the config's cap, or that of the data.
        data, split, val_annotations, val_images: As in `evaluate`, whose classes and cap the file then has.

    >>> export(detector, "model.onnx")
    >>> export(detector, "fixed.onnx", size=(640, 480), batch=4)
    """
    path, spec = Path(output).expanduser(), data_spec(data, val_annotations=val_annotations, val_images=val_images)
    sides = _checked_size(size, batch, max_dets)
    check_new_file("output", path, ".onnx", force=force)
    require("onnx")
    require("onnxruntime")
    detector = as_detector(detector, **loading)
    if (config := detector.config) is None:
        raise UserError(f"{detector.checkpoint} is exported already: give a config and its checkpoint.")
    if config.detector.final is None:
        raise refusal(config.detector.no_nms)
    if config.tta:
        raise refusal("test-time augmentation has no graph", "drop `tta`")
    if detector.device != "cpu":  # a GPU rounds too coarsely for the check
        detector = replace(detector, device="cpu")
    detector.announce()
    if max_dets:
        detector = detector.with_cap(int(max_dets))
    own: Sequence[Pixels] = []
    count, cap = COUNTED_IMAGES if sides else CHECKED_IMAGES, COCO_CAP
    if spec.names_val or spec.val_images or split != "val":
        val = load_val(config, spec, split, unlabelled=True)
        detector, cap = detector.for_data(val), val.max_dets
        crowded = np.argsort(-np.bincount(val.objects.image, minlength=len(val.images)))[:count]
        own = [val.images[row] for row in crowded]
    elif not images:
        with suppress(UserError):  # the config's data need not be on this machine
            own = _spread(load_val(config, spec, unlabelled=True).images, count)
    if images:
        files = _spread(find_files(images), count)
        own = [frame.pixels for frame in islice(read_frames(files, pixel_range=detector.pixel_range), count)]

    from ciou_plugin.hosts.export import check  # torch comes after the host, and after quick refusals

    pixels = list(map(detector.predictor.pixels, own or check.generated_images()))

    def checked(detector: Detector) -> tuple[dict[str, Any], bytes, Agreement]:
        assert detector.config is not None
        host, settings = detector.predictor, detector.config.detector
        network: Any = detector.config.traceable(host.model)
        about = {
            "classes": host.classes,
            "pixel_range": host.pixel_range,
            "nms": network.final.options.in_effect(),
            "score_threshold": settings.score_threshold,
            "operating_threshold": min(settings.cuts, default=None),
            "max_detections": settings.cap,
        }
        if not sides:
            known = network.preparation.input_size
            about |= {"input_size": known and list(known[::-1]), "long_side": network.preparation.long_side}
            return about, *check.any_size(host, network, about, pixels)
        if network.cascade:
            name = type(host.model).__name__
            raise refusal(f"{name} is an R-CNN, whose second stage has no fixed shapes", "leave out `size`")
        about |= network.fitting(*sides)
        about["max_detections"] = min(int(max_dets or settings.cap or cap), MOST_CANDIDATES)
        return about, *check.fixed_shape(host, network, about, pixels, int(batch or 1))

    about, contents, *checks = checked(detector)
    if checks[0].boxes < ENOUGH_BOXES:
        checks.append(checked(_with_lower_threshold(detector, pixels[0]))[2])
    if not any(each.boxes for each in checks):
        raise UserError(
            "The export cannot be checked, as the detector finds no box even with no score threshold: "
            "name some images with objects, or give a checkpoint that works."
        )
    with replacing(path) as draft:
        draft.write_bytes(contents)
    outputs = ("boxes", "scores", "labels", "masks")[: 2 + len(detector.predictor.iou_types)]
    return Exported(path, outputs, about, tuple(checks))


def _spread(items: Sequence[Any], count: int) -> Sequence[Any]:
    return items[:: max(len(items) // count, 1)][:count]


def _checked_size(size: Any, batch: int | None, max_dets: int | None) -> tuple[int, int] | None:
    check_counts(1, LARGEST_BATCH, batch=batch)
    check_counts(1, MOST_CANDIDATES, max_dets=max_dets)
    if size is None:
        if batch or max_dets:
            name = "batch" if batch else "max_dets"
            raise UserError(f"`{name}` belongs to a file with fixed shapes: add `size`, or drop it.")
        return None
    sides = list(map(str, size)) if isinstance(size, tuple | list) else str(size).lower().split("x")
    if len(sides) not in (1, 2) or not all(side.isdecimal() and 0 < int(side) <= LONGEST_SIDE for side in sides):
        raise UserError(f"`size` is {size!r}: give a width and a height of up to {LONGEST_SIDE}, as in 640x480.")
    return int(sides[0]), int(sides[-1])


def _with_lower_threshold(detector: Detector, image: np.ndarray) -> Detector:
    """Two empty lists agree whatever the graph does, so a copy that differs in the threshold is checked too."""
    assert detector.config is not None
    for threshold in LOWER_THRESHOLDS:
        lowered = replace(detector, config=detector.config.down_to(threshold))
        if lowered.config is not detector.config and len(lowered.predict(image).scores) >= ENOUGH_BOXES:
            break
    note(f"The detector finds little in these images, so a copy with the threshold {threshold:g} is checked too.")
    return lowered
