"""Compare our NMS with plain NMS and mmcv's Soft-NMS on four real detectors, and print Markdown tables.

    python tools/run.py python tools/nms_table.py [--data DIR]

Every NMS gets the boxes at or above the detector's score threshold, may return none below it, and returns at most 100.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.records import Source
from ciou_plugin.evaluation.metrics import Scores, evaluate
from ciou_plugin.experiments.tune.replay import Replay
from ciou_plugin.experiments.tune.search import Search, grid, search
from ciou_plugin.hosts.predictor import Candidates
from ciou_plugin.mmdet.config.loading import soft_nms
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.reporting.tables import Table, interval, markdown, points, signed

if __name__ == "__main__":
    sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
from ciou_plugin.ops.options import plain_nms
from tools.benchmarks.boxes import DETECTORS, read_candidates

ROWS = {
    "stock": "Stock NMS",
    "plain": "Plain NMS, best threshold",
    "soft": "Soft-NMS, best of three",
    "merge": "Ours, merge only",
    "default": "Ours, the recipes' rule",
    "tuned": "Ours, tuned (held out)",
}
METRICS = ("AP", "AR100", "Best F1")
CUTS = (0.1, 0.25, 0.5)


def _ground_truth(path: Path, image_ids: list[int]) -> Dataset:
    content, wanted = json.loads(path.read_bytes()), set(image_ids)
    content["images"] = [image for image in content["images"] if image["id"] in wanted]
    content["annotations"] = [each for each in content["annotations"] if each["image_id"] in wanted]
    with tempfile.TemporaryDirectory() as folder:
        subset = Path(folder) / path.name
        subset.write_text(json.dumps(content), "utf-8")
        return read_dataset(Source(subset), check_images=False)


def replay_of(data: Path, name: str) -> Replay:
    detector = DETECTORS[name]
    with np.load(data / detector.candidates) as file:
        image_ids = file["image_ids"].tolist()
    dataset = _ground_truth(data / detector.ground_truth, image_ids)
    scenes = dict(zip(image_ids, read_candidates(data, name, detector.score_threshold), strict=True))
    candidates = [Candidates(*(column.numpy() for column in scenes[image])) for image in dataset.image_ids]
    category_ids = np.array(dataset.category_ids)
    labels = np.full(category_ids.max() + 1, -1)
    labels[category_ids] = np.arange(len(category_ids))
    return Replay(dataset, candidates, labels, detector.score_threshold, cap=detector.max_num, soft_nms=soft_nms)


def figures(scores: Scores) -> np.ndarray:
    """In the order of `METRICS`."""
    return np.array([scores.summary["AP"], scores.summary["AR100"], scores.operating_point.f1])


def _gains_table(metric: int, results: Mapping[str, Mapping[str, np.ndarray]]) -> Table:
    stock = np.array([each["stock"][metric] for each in results.values()])
    rows = [[ROWS["stock"], *map(points, stock), ""]]
    for row, title in list(ROWS.items())[1:]:
        gains = np.array([each[row][metric] for each in results.values()]) - stock
        rows.append([title, *map(signed, gains), signed(gains.mean())])
    return Table(METRICS[metric], [METRICS[metric], *results, "Mean gain"], rows)


def _default_table(searches: Mapping[str, Search]) -> Table:
    """How sure the gain of the recipes' rule is, and what choosing its constants on these detectors has added to it."""
    settings = grid(0.5)
    gains = np.array(
        [[found.tried[each] - found.tried[found.settings["stock"]] for each in settings] for found in searches.values()]
    )
    chosen = (gains.sum(0) - gains).argmax(1)
    left_out = gains[np.arange(len(gains)), chosen]
    paper = gains[:, settings.index(NMSOptions(decay="distance", merge_threshold=0.8))]
    differences = [found.gains["default", "stock"]["AP"] for found in searches.values()]
    rows = [
        ["The recipes' rule: 95% interval", *(interval(each) if each else "" for each in differences), ""],
        ["Ours, as chosen on the other three", *map(signed, left_out), signed(left_out.mean())],
        ["The paper's S+D, with merge", *map(signed, paper), signed(paper.mean())],
    ]
    return Table("Gain in AP", ["Gain in AP", *searches, "Mean gain"], rows)


def _costs_table(replays: Mapping[str, Replay], searches: Mapping[str, Search]) -> Table:
    """What an application that cuts at a fixed score would notice, on the detector where it is worst."""

    def measured(name: str, row: str) -> np.ndarray:
        results = replays[name].results(searches[name].settings[row])
        at_cuts = (evaluate(results, "bbox", score_threshold=cut) for cut in CUTS)
        return np.array([len(results), *(each.operating_point.f1 for each in at_cuts)])

    stock, rows = np.array([measured(name, "stock") for name in replays]), []
    for row in ("soft", "merge", "default"):
        own = np.array([measured(name, row) for name in replays])
        rows.append([ROWS[row], f"{(own[:, 0] / stock[:, 0]).max():.2f}", *map(signed, (own - stock)[:, 1:].min(0))])
    header = ["At worst", "Boxes, times stock", *(f"F1 from {cut}" for cut in CUTS)]
    return Table("At a fixed score", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    default = os.environ.get("CIOU_TEST_DATA") or None
    parser.add_argument("--data", type=Path, default=default, help="the real test data; by default $CIOU_TEST_DATA")
    data = parser.parse_args().data
    if data is None or not all((data / each.candidates).is_file() for each in DETECTORS.values()):
        parser.error("--data must be the folder of real test data, which holds candidates/ and yolox_nano/")

    replays, searches, results = {}, {}, {}
    for name, detector in DETECTORS.items():
        replay = replays[name] = replay_of(data, name)
        found = searches[name] = search(replay, grid(detector.iou_threshold), plain_nms(detector.iou_threshold))
        scores = {**found.scores, "tuned": evaluate(found.held_out["tuned"], "bbox")}
        results[name] = {row: figures(scores[row]) for row in ROWS}
    tables = [*(_gains_table(metric, results) for metric in range(len(METRICS))), _default_table(searches)]
    print("\n\n".join(map(markdown, [*tables, _costs_table(replays, searches)])))


if __name__ == "__main__":
    main()
