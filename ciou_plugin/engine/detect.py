"""Detecting in loose images and videos: into files, or into pictures that set the stock NMS beside ours."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ciou_plugin.data.boxes import to_xywh
from ciou_plugin.data.records import Detections
from ciou_plugin.engine import folders, writers
from ciou_plugin.engine.data import as_path
from ciou_plugin.engine.detector import Detector, as_detector
from ciou_plugin.engine.frames import Frame, Skip, find_files, is_video, read_frames
from ciou_plugin.engine.scoring import SHOWN_FROM_SCORE
from ciou_plugin.engine.tiles import SMALLEST_TILE, note_if_shrunk, predict_in_tiles
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.overlaps import box_pairs
from ciou_plugin.files import check_new_file, check_writable
from ciou_plugin.hosts.config import Config, PathLike
from ciou_plugin.hosts.predictor import Pixels, Predictor, size_of
from ciou_plugin.ops.checks import check_counts, check_fraction
from ciou_plugin.progress import note, track

STOCK, OURS, ALONE = "stock", "ours", "detections"  # the passes over an image
CAP_FACTORS = 1, 3, 10  # an image that fills one of these multiples of the config's cap gets the next
LEAST_CONFIDENT = 0.1  # a cap that is filled with lower scores hides no object
FILES_AT_ONCE, FRAMES_AT_ONCE = 64, 16


class Detected(NamedTuple):
    classes: Sequence[str]
    cuts: np.ndarray  # for each class: the score from which it was drawn, counted and written as a label
    totals: dict[str, np.ndarray]  # for each pass and class
    frames: int
    written: dict[str, Path]
    skipped: list[str]  # a sentence for each file that could not be read


def detect(
    model: Detector | Config | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    out: PathLike | None = None,
    counts: PathLike | None = None,
    yolo: PathLike | None = None,
    show_dir: PathLike | None = None,
    score_thr: float | None = None,
    max_dets: int | None = None,
    tile: int | None = None,
    captions: bool = True,
    report: Callable[[dict[str, Any]], object] | None = None,
    **loading: Any,
) -> Detected:
    """Detect in images, videos and folders of them. Files that cannot be read are skipped, and named in the result.

    Args:
        model: A `Detector`, or what `load` takes, with its keywords in `loading`.
        out, counts, yolo, show_dir: A .json or .csv file of detections, a .csv file of counts, a folder of YOLO
            labels, and one of pictures. With none of the first three, each image is drawn with both NMS.
        score_thr: The lowest score to keep. By default the config's cuts, or else 0.3, but `out` gets every score.
        max_dets: The cap. By default the config's, and a higher one for an image that fills it.
        tile: Slice large images into tiles of this many pixels.
        captions: Whether pictures name each box's class and score.
        report: Called for each frame with its entry of `ciou detect --json`.

    >>> detect(detector, "slides", counts="counts.csv", tile=640).skipped
    """
    skipped: list[str] = []

    def skip(error: UserError) -> None:
        skipped.append(str(error))
        note(f"Skipped: {error}")

    out, counts, yolo, show_dir = map(as_path, (out, counts, yolo, show_dir))
    check_fraction("`score_thr`", score_thr or 0)
    check_counts(max_dets=max_dets)
    check_counts(SMALLEST_TILE, tile=tile)
    check_new_file("out", out, ".json", ".csv")
    check_new_file("counts", counts, ".csv")
    folders.refuse_if_used(yolo, "yolo")
    folders.refuse_if_used(show_dir, "show_dir")
    if out and counts and out.resolve() == counts.resolve():
        raise UserError(f"`out` and `counts` are both {out}: give each a file of its own.")
    only_draws = not (out or counts or yolo)
    check_writable(folders.WORK_DIRS if only_draws and not show_dir else None)
    detector = as_detector(model, **loading).down_to(score_thr)
    files = find_files(paths, skip)

    has_video = any(map(is_video, files))
    detector.announce()
    cuts = np.array(detector.cuts or [SHOWN_FROM_SCORE] if score_thr is None else [score_thr])
    lowest = (score_thr or 0) if out else cuts.min()  # of the scores that any output needs
    in_pairs = only_draws and not (has_video or loading.get("adapt") or loading.get("stock_nms"))
    predictors = {
        name: each.predictor if max_dets else _uncapped(each, cuts.min(), lowest)
        for name, each in _passes(detector, in_pairs, max_dets).items()
    }
    *_, predictor = predictors.values()
    classes, cuts = predictor.classes, np.resize(cuts, len(predictor.classes))
    frames = read_frames(files, skip, predictor.pixel_range)
    at_once = FRAMES_AT_ONCE if has_video else 1 if tile else FILES_AT_ONCE
    found = _predict(predictors, frames, tile, at_once, skip)
    if (first := next(found, None)) is None:  # nothing is created until one frame has worked
        raise UserError(skipped[0] if skipped else f"{files[0]} holds no frame: name another video.")
    if only_draws:
        show_dir = folders.fresh(show_dir, folders.WORK_DIRS / f"detect_{detector.name}")
        out = show_dir / "detections.csv" if has_video else None

    totals, count, largest = {name: np.zeros(len(classes), int) for name in predictors}, 0, first[0]
    with ExitStack() as stack:
        results = writers.csv_results if out and out.suffix.lower() == ".csv" else writers.coco_results
        write_all = stack.enter_context(results(out, classes)) if out else None
        sorts = ((writers.class_counts, counts), (writers.yolo_labels, yolo))
        write_shown = [stack.enter_context(writer(path, classes)) for writer, path in sorts if path]
        draw = stack.enter_context(writers.pictures(show_dir, classes if captions else None)) if show_dir else None
        for frame, passes in track(itertools.chain([first], found), "Detecting", None if has_video else len(files)):
            # Pictures, counts and labels show only what passes the cuts. A results file that was asked for gets more.
            shown = {name: _best(each, cuts[each.labels], max_dets) for name, each in passes.items()}
            kept = shown if only_draws else {ALONE: _best(passes[ALONE], lowest, max_dets)}
            try:
                picture = draw and str(draw(frame, shown))
            except UserError as error:  # the host has read a file in which Pillow finds damage
                skip(error)
                continue
            if write_all:
                write_all(frame, kept[ALONE])
            for write in write_shown:
                write(frame, shown[ALONE])
            if report:
                report(writers.as_json(frame, picture, kept, classes))
            for name, each in shown.items():
                totals[name] += np.bincount(each.labels, minlength=len(classes))
            count, largest = count + 1, max(largest, frame, key=lambda each: max(size_of(each.pixels)))
    if tile is None:
        note_if_shrunk(predictor, largest.pixels, largest.file)
    written = {"results": out, "counts": counts, "labels": yolo, "pictures": show_dir}
    return Detected(classes, cuts, totals, count, {name: path for name, path in written.items() if path}, skipped)


def _passes(detector: Detector, in_pairs: bool, max_dets: int | None) -> dict[str, Detector]:
    """The detector alone or, where it has an NMS to swap, with the stock NMS and with ours."""
    if detector.config is None:
        if max_dets and detector.cap and detector.cap < max_dets:
            raise UserError(f"`max_dets` is above the cap of {detector.checkpoint}, {detector.cap}: export it again.")
        return {ALONE: detector}
    detector = detector.with_config(config := detector.config.swapped(max_dets=max_dets))
    if not (in_pairs and config.detector.final):
        return {ALONE: detector}
    stock, ours = (replace(detector, config=each) for each in config.nms_pair())
    return {STOCK: stock, OURS: detector if config.detector.final.ours else ours}


def _predict(
    predictors: dict[str, Predictor], frames: Iterator[Frame], tile: int | None, at_once: int, skip: Skip
) -> Iterator[tuple[Frame, dict[str, Detections]]]:
    """Each frame with its detections in each pass. If a group of frames fails, they are tried one by one."""
    while group := list(itertools.islice(frames, at_once)):
        pixels = [frame.pixels for frame in group]
        try:
            found = {name: list(predict_in_tiles(each, pixels, tile)) for name, each in predictors.items()}
        except UserError as error:
            if len(group) == 1:
                skip(error)
            else:
                yield from _predict(predictors, iter(group), tile, 1, skip)
        else:
            yield from ((frame, {name: found[name][at] for name in found}) for at, frame in enumerate(group))


def _best(found: Detections, lowest: float | np.ndarray, most: int | None) -> Detections:
    ranks = np.argsort(np.argsort(-found.scores, kind="stable"))
    return found.select((found.scores >= lowest) & (ranks < (most or len(ranks))))


def _uncapped(detector: Detector, cut: float, lowest: float) -> Predictor:
    """Its predictor, made to look again under a higher cap where confident detections fill the config's."""
    usual, own_cap = detector.predictor, detector.cap or 0

    def fills(found: Detections, cap: int) -> bool:
        """Whether the cap may have hidden objects.

        Nine tenths count as full, as a host may drop a few boxes after the cap. Duplicates, which a decay keeps, are
        no sign of more objects: half may be such while all scores pass the cut, and otherwise a tenth.
        """
        if not (cap and len(found.scores) >= 0.9 * cap and found.scores.min() >= max(lowest, LEAST_CONFIDENT)):
            return False
        boxes = to_xywh(found.boxes.astype(float), "xyxy")
        pairs = box_pairs(found.labels, boxes, found.labels, boxes, np.zeros(len(boxes), bool))
        duplicates = len(np.unique(pairs.detections[pairs.detections > pairs.objects]))
        return duplicates < cap * (0.5 if found.scores.min() >= cut else 0.1)

    @cache
    def with_cap(cap: int) -> Predictor | None:
        if (roomier := detector.with_cap(cap)) is detector:
            return None
        note(f"Some images fill the cap, so they get one of {cap}: `max_dets` sets another.")
        return roomier.predictor

    def predict(images: Iterable[Pixels]) -> Iterator[Detections]:
        images, again = itertools.tee(images)
        for found, image in zip(usual.predict(images), again, strict=True):
            for lower, higher in itertools.pairwise(CAP_FACTORS):
                if fills(found, lower * own_cap) and (roomier := with_cap(higher * own_cap)):
                    [found] = roomier.predict([image])
            yield found

    uncapped: Any = copy.copy(usual)
    uncapped.predict = predict
    return uncapped
