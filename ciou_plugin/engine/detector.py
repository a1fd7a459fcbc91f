"""A detector with its weights, from either host or from an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, overload

import numpy as np
import PIL.Image
import PIL.ImageOps

from ciou_plugin.data.dataset import COCO_CAP, Dataset
from ciou_plugin.data.depth import checked_range, find_range, to_8_bits
from ciou_plugin.data.pixels import read_image
from ciou_plugin.data.records import Detections, Image, IouType, PixelRange
from ciou_plugin.engine.devices import check_device, device_in_words
from ciou_plugin.engine.tiles import predict_in_tiles
from ciou_plugin.engine.weights import find_weights
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.config import Config, Imports, Options, PathLike
from ciou_plugin.hosts.detector import cuts_of
from ciou_plugin.hosts.discovery import load_config, without_host_warnings
from ciou_plugin.hosts.export.predictor import OnnxPredictor
from ciou_plugin.hosts.predictor import Pixels, Predictor
from ciou_plugin.progress import note, quiet

Picture = PathLike | PIL.Image.Image | np.ndarray


@dataclass(frozen=True, eq=False)
class Detector:
    """What `load` returns. Several threads may share one."""

    config: Config | None  # None for an ONNX file
    checkpoint: Path
    device: str = "cpu"
    given_classes: tuple[str, ...] | None = None  # for a checkpoint that stores no names
    given_range: PixelRange | None = None

    @property
    def pixel_range(self) -> PixelRange | None:
        """The values that are black and white in an image of over 8 bits. None for a model of 8-bit images."""
        return self.predictor.pixel_range

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that the labels stand for."""
        return self.predictor.classes

    @overload
    def predict(self, images: Picture, tile: int | None = None) -> Detections: ...

    @overload
    def predict(self, images: list[Any] | tuple[Any, ...], tile: int | None = None) -> list[Detections]: ...

    def predict(self, images: Any, tile: int | None = None) -> Any:
        """Find the objects in one image, or in each of a list.

        An image is a path, a PIL image, or an H x W x 3 array of RGB bytes, or of deeper values if the
        detector has a `pixel_range`. The result has NumPy arrays: `boxes` as x1, y1, x2, y2 in the image's
        pixels, falling `scores`, `labels` that index `classes`, and `masks` or None. `tile` slices a large
        image into tiles of that many pixels.

        >>> found = detector.predict("street.jpg")
        >>> [detector.classes[label] for label in found.labels[found.scores > 0.5]]
        """
        is_one = not isinstance(images, Iterable) or isinstance(images, str | bytes) or hasattr(images, "shape")
        given: Iterator[Pixels] = (_pixels(each, self.pixel_range) for each in ([images] if is_one else images))
        given = given if self.pixel_range else _with_one_range(given)
        found = [each._replace(classes=self.classes) for each in predict_in_tiles(self.predictor, given, tile)]
        return found[0] if is_one else found

    @cached_property
    def predictor(self) -> Predictor:
        """It is built on first use, so that a command can first check its inputs and read the data's classes."""
        if self.config is None:
            predictor: Predictor = OnnxPredictor(self.checkpoint)
            predictor.class_agnostic = predictor.metadata.get("nms", {}).get("class_agnostic", False)
        else:
            import torch

            bytes(31 << 20)  # once so large a block is freed, glibc keeps one batch's memory for the next
            with without_host_warnings(), torch.random.fork_rng(devices=[]):
                torch.meshgrid(torch.ones(1), torch.ones(1))  # torch warns once of the hosts' way to call this
                predictor = self.config.load(self.checkpoint, self.given_classes, self.device)
            if len(self.cuts) not in (0, 1, len(predictor.classes)):
                raise UserError(
                    f"{self.config} has cuts for {len(self.cuts)} classes, and {self.checkpoint} has "
                    f"{len(predictor.classes)}: tune it again, or remove its class_min_scores."
                )
            if final := self.config.detector.final:
                predictor.class_agnostic = final.class_agnostic
        if self.given_range and predictor.raw_pixels:
            raise UserError("`pixel_range` has no effect, as the config asks for each file's own values: drop it.")
        predictor.pixel_range = self.given_range or predictor.pixel_range
        return predictor

    @property
    def name(self) -> str:
        return (self.config.path if self.config else self.checkpoint).stem

    @property
    def iou_types(self) -> tuple[IouType, ...]:
        return (self.config.summary if self.config else self.predictor).iou_types

    @property
    def cap(self) -> int | None:
        """The most detections for one image."""
        return self.config.detector.cap if self.config else self.predictor.metadata.get("max_detections")

    @property
    def cuts(self) -> list[float]:
        """The scores at which it cuts on purpose: one for each class, one for all, or none."""
        if self.config:
            return self.config.detector.cuts
        about = self.predictor.metadata
        nms = {"min_score": about.get("operating_threshold"), **about.get("nms", {})}
        return cuts_of(nms, about["score_threshold"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predictor"}

    def with_config(self, config: Config) -> Detector:
        """The same weights under other settings. What those change is said."""
        assert self.config is not None
        for line in config.changes:
            if line not in self.config.changes:
                note(line)
        return self if config.text == self.config.text else replace(self, config=config)

    def down_to(self, score: float | None) -> Detector:
        """One that returns scores as low as this."""
        if score is None:
            return self
        if self.config:
            return self.with_config(self.config.down_to(score).checked())
        if score < (lowest := max(self.cuts or [self.predictor.metadata["score_threshold"] or 0])):
            raise UserError(
                f"`score_thr` is {score:g}, but {self.checkpoint} returns scores from {lowest:g} only: "
                "give a higher one, or export it again with a lower threshold."
            )
        return self

    def with_cap(self, cap: int) -> Detector:
        """One that returns this many detections for an image. An ONNX file that cannot says so."""
        if self.config:
            return self.with_config(self.config.swapped(max_dets=cap))
        if self.cap and self.cap < cap:
            note(f"{self.checkpoint} returns at most {self.cap} detections, and {cap} are called for: export it again.")
        return self

    def for_data(self, dataset: Dataset) -> Detector:
        """One that returns as many detections as count on the data, whose classes serve where it has no names."""
        # A loaded detector keeps its model, unless its classes are only numbers.
        is_named = self.given_classes or ("predictor" in vars(self) and self.classes[0] != "0")
        detector = self if is_named or not self.config else replace(self, given_classes=dataset.classes)
        return detector.with_cap(dataset.max_dets) if dataset.max_dets > COCO_CAP else detector

    def announce(self) -> None:
        if self.config is None:
            note("Running on the CPU, in ONNX Runtime.")
        else:
            announce(self.config, self.device)


def load(
    model: PathLike | Config | Detector,
    checkpoint: PathLike | None = None,
    *,
    device: str | None = None,
    classes: Sequence[str] | None = None,
    pixel_range: PixelRange | None = None,
    cfg_options: Options | None = None,
    imports: Imports = None,
    adapt: bool = False,
    stock_nms: bool = False,
    tta: bool = False,
    lazy: bool = False,
) -> Detector:
    """Load a detector. It prints nothing: its remarks go to the logger "ciou_plugin".

    Args:
        model: A config, anything that `load_config` takes, or an ONNX file that `export` wrote.
        checkpoint: The weights for a config: a file, a work folder for its last checkpoint, a web address,
            or "zoo" for those of the host's model zoo.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        classes: The names, in label order, for a checkpoint that stores none.
        pixel_range: The values for black and white in images of over 8 bits, in place of those that it stores.
        cfg_options, imports: As the `options` and `imports` of `load_config`.
        adapt: Put our NMS into a stock config.
        stock_nms: Use the host's NMS in place of ours.
        tta: Use test-time augmentation.
        lazy: Build the model only on first use, and print the remarks, as the commands do.

    >>> detector = load("yolox_nano_ciou", "coco.pth", device="cpu")
    """
    given = [name for name, value in locals().items() if name not in ("model", "pixel_range", "lazy") and value]
    pixel_range, classes = checked_range(pixel_range), tuple(classes) if classes else None
    with nullcontext() if lazy else quiet():
        if isinstance(model, Detector) or is_exported(model):
            detector = model if isinstance(model, Detector) else Detector(None, Path(str(model)).expanduser())
            state = "a loaded detector" if detector.config else f"{detector.checkpoint}, which runs as it was exported"
            for name in given:
                if name != "device" or str(device) != detector.device:
                    subject = "A checkpoint" if name == "checkpoint" else f"`{name}`"
                    raise UserError(f"{subject} has no effect on {state}: drop it.")
        else:
            if not checkpoint:
                raise UserError(
                    f"No checkpoint follows {model}: give a file, an address, or zoo for the model zoo's weights."
                )
            if adapt and stock_nms:
                raise UserError("`adapt` asks for our NMS and `stock_nms` for the host's: drop one.")
            device, config = check_device(device), load_config(model, cfg_options, imports)
            config = config.with_tta() if tta else config
            if adapt or stock_nms:
                config = config.with_nms("stock" if stock_nms else None)
            weights = find_weights(config.checked(), checkpoint)
            detector = Detector(config, weights, device or config.summary.device, classes)
        if pixel_range:
            detector = replace(detector, given_range=pixel_range)
        if not lazy and detector.classes != (classes or detector.classes):  # which builds the model
            raise UserError(f"{detector.checkpoint} and its config already name the classes: leave out `classes`.")
    return detector


as_detector = partial(load, lazy=True)


def is_exported(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx"


def announce(config: Config, device: str) -> None:
    """Say what has been changed in the config, and on which device it runs."""
    for line in (*config.changes, *config.summary.remarks, f"Running on {device_in_words(device)}."):
        note(line)


def _with_one_range(images: Iterator[Pixels]) -> Iterator[Pixels]:
    """Deep files share one range. The images are read ahead only once such a file has come."""
    for image in images:
        if isinstance(image, Image) and image.extremes:
            rest = [image, *images]
            shared = find_range(each.extremes for each in rest if isinstance(each, Image))
            yield from (each._replace(pixel_range=shared) if isinstance(each, Image) else each for each in rest)
        else:
            yield image


def _pixels(image: Picture, pixel_range: PixelRange | None) -> Pixels:
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image).expanduser())
    if isinstance(image, PIL.Image.Image):
        upright = PIL.ImageOps.exif_transpose(image)
        image = np.asarray(upright if upright.mode[0] in "IF" else upright.convert("RGB"))
    if not isinstance(image, np.ndarray):
        raise UserError(f"An image is a {type(image).__name__}: pass a path, a PIL image or a NumPy array.")
    if image.dtype != np.uint8:
        if pixel_range is None or image.dtype.kind not in "uif":
            raise UserError(
                f"An image holds {image.dtype} values: pass uint8 values from 0 to 255, or the file's path, "
                "or load the detector with a `pixel_range`."
            )
        image = to_8_bits(np.dstack([image] * 3) if image.ndim == 2 else image, pixel_range)
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        fix = "pass a list of images" if image.ndim == 4 else "pass it as height x width x 3, in RGB order"
        order = ", with its channels first" if image.ndim == 3 and len(image) == 3 and image.size else ""
        raise UserError(f"An image has the shape {image.shape}{order}: {fix}.")
    return np.ascontiguousarray(image)
