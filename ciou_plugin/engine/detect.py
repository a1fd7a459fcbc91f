"""Detecting in loose images: into a results file, or into pictures that set the stock NMS beside ours."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES
from ciou_plugin.data.images import read_image
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.engine import folders, outputs
from ciou_plugin.engine.detector import Detector, as_detector
from ciou_plugin.errors import UserError
from ciou_plugin.files import check_writable, replacing
from ciou_plugin.hosts.predictor import Predictor
from ciou_plugin.ops.checks import check_fraction
from ciou_plugin.progress import note, track
from ciou_plugin.reporting.tables import OURS, STOCK

ALONE = "Detections"  # in place of the name of an NMS, where there is one pass
HIGHER_CAP, LEAST_CONFIDENT = 10, 0.1  # times the config's cap, for an image that fills it with such scores


@dataclass(frozen=True)
class Request:
    """What `ciou detect` is asked for, beside the model."""

    paths: Sequence[Path]  # of images, or of folders of them
    results: Path | None = None
    pictures: Path | None = None  # where to draw. With no `results`, there is a default
    score_threshold: float | None = None  # by default, a results file gets all that the model returns
    captions: bool = True
    max_dets: int | None = None  # by default the config's cap, and a higher one for an image that fills it

    @property
    def draws(self) -> bool:
        return self.results is None or self.pictures is not None

    @property
    def shown_from(self) -> float:
        return outputs.SHOWN_FROM_SCORE if self.score_threshold is None else self.score_threshold

    @property
    def kept_from(self) -> float:
        return self.shown_from if self.results is None else self.score_threshold or 0.0

    @property
    def confident_from(self) -> float:
        return max(self.kept_from, LEAST_CONFIDENT)


class Found(NamedTuple):
    image: Path
    picture: Path | None
    detections: Mapping[str, Detections]  # under STOCK and OURS, or under ALONE


class Detected(NamedTuple):
    classes: Sequence[str]  # which the labels index
    images: list[Found]


def image_files(paths: Sequence[Path]) -> list[Path]:
    """Each file, and the images in each folder. One that is named twice counts once."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif found := [each for each in path.glob("[!.]*") if each.suffix.lower() in IMAGE_SUFFIXES]:
            files += sorted(found)
        else:
            raise UserError(f"{path} holds no image: name image files, or the folder that they lie in.")
    return list(dict.fromkeys(files))


def detect(model: Any, request: Request, **loading: Any) -> Detected:
    """A results file takes one pass, with the model's own NMS. Pictures alone take one with each NMS."""
    folder = _check(request, model)
    detector = as_detector(model, **loading).down_to(request.score_threshold)
    files, images = _read(request.paths)
    detector.announce()
    if (config := detector.config) is None:
        return _detect_exported(detector, files, images, request, folder)
    config, passes = config.swapped(max_dets=request.max_dets), {}
    passes[ALONE] = detector.with_config(config)
    if request.results is None and config.detector.final and not (loading.get("adapt") or loading.get("stock_nms")):
        passes = {
            name: replace(detector, config=each) for name, each in zip((STOCK, OURS), config.nms_pair(), strict=True)
        }
    predictors: dict[str, Predicting] = {
        name: each.predictor if request.max_dets else _Uncapped(each, request) for name, each in passes.items()
    }
    return _run(predictors, files, images, request, folder)


def _detect_exported(
    detector: Detector, files: Sequence[Path], images: Sequence[Image], request: Request, folder: Path
) -> Detected:
    cap = detector.predictor.metadata.get("max_detections")
    advice = f"{detector.checkpoint} returns at most {cap} detections: export it again with a higher cap"
    if cap and cap < (request.max_dets or 0):
        raise UserError(f"`max_dets` is {request.max_dets}, but {advice}.")
    detected = _run({ALONE: detector.predictor}, files, images, request, folder)
    if full := [each.image for each in detected.images if _is_cut(each.detections[ALONE], cap, request.confident_from)]:
        note(f"Objects are likely missing in {len(full)} of the images, such as {full[0]}, since {advice}.")
    return detected


def _is_cut(found: Detections, cap: float | None, score: float) -> bool:
    """Whether the cap has dropped detections of this score. A host may remove a few empty boxes after it."""
    return bool(cap and len(found.scores) >= 0.9 * cap and found.scores.min() >= score)


class _Uncapped:
    """A detector that looks again, under a higher cap, at an image whose confident detections fill the config's."""

    def __init__(self, detector: Detector, request: Request) -> None:
        assert detector.config is not None
        self._detector, self._config, self._score = detector, detector.config, request.confident_from
        self._usual, self._cap, self.classes = detector.predictor, detector.config.detector.cap, detector.classes

    @cached_property
    def _roomy(self) -> Predictor:
        cap = HIGHER_CAP * (self._cap or 0)
        note(f"Some images fill the cap of {self._cap} detections, so they get one of {cap}: `max_dets` sets another.")
        return self._detector.with_config(self._config.swapped(max_dets=cap)).predictor

    def predict(self, images: Sequence[Image]) -> Iterator[Detections]:
        for image, found in zip(images, self._usual.predict(images), strict=True):
            yield from self._roomy.predict([image]) if _is_cut(found, self._cap, self._score) else [found]


Predicting = Predictor | _Uncapped


def _check(request: Request, model: str | Path) -> Path:
    """Returns the default folder for pictures."""
    check_fraction("`score_thr`", request.shown_from)
    if request.results is not None and request.results.suffix != ".json":
        raise UserError(f"`out` is {request.results}: end it with .json, as it gets COCO results.")
    outputs.check_destinations(request.results, None)
    default = folders.WORK_DIRS / f"detect_{Path(model).stem}"
    folders.refuse_if_used(request.pictures)
    check_writable((request.pictures or default) if request.draws else None)
    return default


def _read(paths: Sequence[Path]) -> tuple[list[Path], list[Image]]:
    files = image_files(paths)
    return files, [read_image(file) for file in track(files, len(files), "Checking images")]


def _run(
    detectors: Mapping[str, Predicting], files: Sequence[Path], images: Sequence[Image], request: Request, default: Path
) -> Detected:
    folder = folders.fresh(request.pictures, default) if request.draws else None
    classes = next(iter(detectors.values())).classes
    found = []
    predictions = zip(files, images, *(each.predict(images) for each in detectors.values()), strict=True)
    for file, image, *passes in track(predictions, len(images), "Detecting"):
        kept = {
            name: _best(each, request.kept_from, request.max_dets) for name, each in zip(detectors, passes, strict=True)
        }
        found.append(Found(file, folder and _draw(file, image, kept, classes, request, folder), kept))
    if request.results is not None:
        outputs.write_loose_results({each.image: each.detections[ALONE] for each in found}, classes, request.results)
    return Detected(classes, found)


def _best(found: Detections, lowest: float, most: int | None) -> Detections:
    ranks = np.argsort(np.argsort(-found.scores, kind="stable"))
    return found.select((found.scores >= lowest) & (ranks < (most or len(ranks))))


def _draw(
    file: Path, image: Image, passes: Mapping[str, Detections], classes: Sequence[str], request: Request, folder: Path
) -> Path:
    from ciou_plugin.reporting import drawing

    shown = {name: each.select(each.scores >= request.shown_from) for name, each in passes.items()}
    panels = {
        f"{name}: {len(each.scores)} found": drawing.draw(image, each, classes, captions=request.captions)
        for name, each in shown.items()
    }
    names = (folder / f"{stem}.jpg" for stem in folders.numbered(Path(file.stem)))  # two folders may share a name
    picture = next(name for name in names if not name.exists())
    with replacing(picture) as draft:
        whole = panels.popitem()[1] if ALONE in passes else drawing.side_by_side(panels)
        whole.save(draft, "JPEG", quality=92, subsampling=0)
    return picture
