"""Tuning from start to end: one pass of the network, the search, and the files that it leaves."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from ciou_plugin.engine import folders
from ciou_plugin.engine.data import as_path, data_spec, load_val
from ciou_plugin.engine.detector import Detector, as_detector
from ciou_plugin.engine.scoring import label_map, relabel
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.results import Results, collect
from ciou_plugin.experiments.tune.replay import Replay
from ciou_plugin.experiments.tune.search import FOLDS, Metric, Search, grid, search
from ciou_plugin.experiments.tune.summary import Tuning, as_json, plot
from ciou_plugin.files import check_writable, write_stored
from ciou_plugin.hosts.config import Config, PathLike
from ciou_plugin.hosts.discovery import load_config
from ciou_plugin.ops.checks import check_choice
from ciou_plugin.ops.options import plain_nms
from ciou_plugin.progress import note, track

FEWEST_IMAGES = 2 * FOLDS


def tune_nms(
    detector: Detector | Config | PathLike,
    data: PathLike | None = None,
    *,
    metric: Metric = "ap",
    output: PathLike | None = None,
    work_dir: PathLike | None = None,
    split: str = "val",
    val_annotations: PathLike | None = None,
    val_images: PathLike | None = None,
    max_dets: int | None = None,
    group_by: str | None = None,
    **loading: Any,
) -> Tuning:
    """Find the best NMS settings from one pass of the network. The result's `config` has them, and is saved.

    Args:
        detector: A `Detector`, or what `load` takes, with its keywords in `loading`.
        metric: "ap" for box AP; or "f1" or "count", for which a cut is chosen for each class too.
        output: The config to write. By default it goes into `work_dir`, which is by default new in work_dirs.
        group_by: A regular expression for the part of a file name that a video's frames or a slide's tiles share.
        data, split, val_annotations, val_images, max_dets: As in `evaluate`.

    >>> better = load(tune_nms(detector, "my_data", metric="count").config, detector.checkpoint)
    """
    spec = data_spec(data, group_by, max_dets=max_dets, val_annotations=val_annotations, val_images=val_images)
    check_choice("`metric`", metric, get_args(Metric))
    detector, path, named = as_detector(detector, **loading), as_path(output), as_path(work_dir)
    if (config := detector.config) is None:
        raise UserError(
            f"{detector.checkpoint} has its NMS built in: tune its config and checkpoint, and export again."
        )
    if path:
        config.check_output(path)
    folders.refuse_if_used(named)
    check_writable(named or folders.WORK_DIRS)
    config.nms_pair()  # refuses a detector with no NMS
    dataset = load_val(config, spec, split)
    if (labelled := len(np.unique(dataset.groups[dataset.objects.image]))) < FEWEST_IMAGES:
        raise UserError(
            f"{dataset.path} has objects in only {labelled} images or groups: tuning needs {FEWEST_IMAGES}."
        )
    detector.announce()
    detector = detector.for_data(dataset)
    config = detector.config or config
    final = config.detector.final
    assert final is not None
    limits: dict[str, Any] = {"max_num": final.max_num}
    if final.class_agnostic:
        limits["class_agnostic"] = True
    if metric == "ap":  # the other metrics choose new cuts
        limits |= {"min_score": final.min_score, "class_min_scores": final.ours and final.ours.class_min_scores}
        if final.min_score is not None and final.min_score < (config.detector.score_threshold or 0):
            note(f"The config's NMS returns scores from {final.min_score:g}, so every NMS gets that threshold.")
            config = config.swapped(score_threshold=final.min_score)
    ours = replace(detector, config=config.swapped(nms=plain_nms(final.plain_threshold, min_score=0)))
    candidates = list(track(ours.predictor.candidates(dataset.images), "Running the network", len(dataset.images)))
    if not any(len(each.scores) for each in candidates):
        raise UserError(f"{ours.checkpoint} finds no box, so there is nothing to tune: train it for longer.")
    labels, threshold = label_map(ours.classes, dataset), config.detector.score_threshold
    replay = Replay(dataset, candidates, labels, threshold, config.detector.cap, config.soft_nms, limits)

    def real_results(nms: Any) -> Results:
        """From another pass of the network: for an NMS that cannot be replayed, and for masks."""
        predictor = replace(detector, config=config.swapped(nms=nms, score_threshold=threshold)).predictor
        cuts = np.resize(np.array(config.detector.cuts if metric == "ap" else [], np.float32), len(labels))
        found = track(predictor.predict(dataset.images), "Running the network", len(dataset.images))
        return collect(dataset, [relabel(each.select(each.scores >= cuts[each.labels]), labels) for each in found])

    options = grid(final.plain_threshold, across_classes=len(labels) > 1 and not final.class_agnostic)
    options += [replace(final.ours.without_cuts(), max_num=None)] if final.ours else []
    stock = options[0] if final.stock == "nms" and not final.class_agnostic else real_results("stock")
    found = search(replay, options, stock, metric)
    has_masks = "segm" in config.summary.iou_types
    row, mask_ap = _row_to_write(real_results, replay, found) if has_masks else (found.winner, {})
    chosen, scores = replay.limited(found.settings[row]), found.scores[row]
    if metric != "ap":
        cuts = found.cuts[row][labels].tolist()  # a class that the data lack has the label -1, and so the shared cut
        chosen = replace(chosen, min_score=min(cuts), class_min_scores=cuts if len(set(cuts)) > 1 else None)
        scores = replay.score(replay.results(chosen), found.cuts[row])

    folder = folders.fresh(named, folders.WORK_DIRS / f"tune_{detector.name}")
    tuned = config.swapped(nms=chosen).with_classes(ours.classes)
    tuned.lost_options = ()  # options for the NMS gave the search its start
    path = tuned.save(path or folder / f"{detector.name}_tuned{config.suffixes[0]}")
    tuning = Tuning(found, row, chosen, scores, mask_ap, load_config(path), folder / "tuning.png")
    plot(found, tuning.plot)
    write_stored(folder / "tuning.json", as_json(tuning))
    return tuning


def _row_to_write(
    real_results: Callable[[Any], Results], replay: Replay, found: Search
) -> tuple[str, dict[str, float]]:
    """The winner or, if it costs mask AP, the next that does not. Also the mask AP of each that was scored."""
    note("Masks cannot be replayed, so the network runs again for their AP.")
    scored = {}
    for row in dict.fromkeys(("stock", found.winner, "default", "merge", "plain")):
        results = real_results("stock" if row == "stock" else replay.limited(found.settings[row]))
        scored[row] = evaluate(results, "segm").summary["AP"] or 0.0
        if row != "stock" and scored[row] >= scored["stock"]:
            return row, scored
    if "stock" not in found.settings:
        raise UserError("Every setting that was tried lowers mask AP against the config's own NMS: keep that one.")
    return "stock", scored
