"""Tuning from start to end: one pass of the network, the search, and the files that it leaves."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ciou_plugin.data.layout import DataSpec
from ciou_plugin.engine import folders, jobs
from ciou_plugin.engine.nms_choice import stock_threshold, with_nms
from ciou_plugin.engine.scoring import detect_all, label_map
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.results import Results, collect
from ciou_plugin.experiments.tune import summary
from ciou_plugin.experiments.tune.replay import Replay
from ciou_plugin.experiments.tune.search import FOLDS, Search, grid, plain, search
from ciou_plugin.files import write_stored
from ciou_plugin.hosts.discovery import open_host
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from ciou_plugin.progress import note, track

FEWEST_IMAGES = 2 * FOLDS
PROBE = 8  # images


@dataclass(frozen=True)
class Tuning:
    found: Search
    config: Path
    plot: Path

    def as_json(self) -> dict[str, Any]:
        return {"config": str(self.config), "plot": str(self.plot), **summary.as_json(self.found)}


def _stock(job: Job, checkpoint: Path, replay: Replay, threshold: float) -> NMSOptions | Results:
    """Plain NMS, if that is what the host does on the first images. Soft-NMS or Fast NMS takes a pass of its own."""
    dataset = replay.dataset
    detector = jobs.load_detector(with_nms(job, "stock"), checkpoint, dataset.classes)
    real = [found.scores[replay.labels[found.labels] >= 0] for found in detector.predict(dataset.images[:PROBE])]
    replayed = replay.results(plain(threshold))
    ours, theirs = np.sort(replayed.scores[replayed.image < PROBE]), np.sort(np.concatenate(real))
    if 0 < len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=1e-3):
        return plain(threshold)
    note("The config's own NMS is not plain NMS, so the network runs once more to score it.")
    return collect(dataset, detect_all(detector, dataset))


def tune(job: Job, checkpoint: Path, spec: DataSpec, work_dir: Path | None, output: Path | None) -> Tuning:
    config = Path(job.config)
    jobs.existing_checkpoint(checkpoint)
    if output is not None and output.exists():
        raise UserError(f"{output} already exists: name a new file with -o.")
    if output is not None and (output.suffix == ".py") != (config.suffix == ".py"):
        raise UserError(
            f"{output} must be a config of the same kind as {config.name}: end its name in {config.suffix}."
        )
    folders.refuse_if_used(work_dir)
    threshold, dataset = stock_threshold(job), jobs.load_val(job, spec)
    if (labelled := len(np.unique(dataset.objects.image))) < FEWEST_IMAGES:
        raise UserError(f"{dataset.path} has objects in only {labelled} images: tuning needs {FEWEST_IMAGES} or more.")

    detector = jobs.load_detector(with_nms(job, RECIPE_NMS), checkpoint, dataset.classes)
    labels = label_map(detector, dataset)
    candidates = list(track(detector.candidates(dataset.images), len(dataset.images), "Running the network"))
    if not any(len(each.scores) for each in candidates):
        raise UserError(f"{checkpoint} finds no box in any image, so there is nothing to tune: train it for longer.")
    replay = Replay(dataset, candidates, labels)
    lowest = jobs.describe(job).score_threshold
    settings = [each.reaching(lowest) for each in grid(threshold)]  # as the written config will hold them
    found = search(replay, settings, _stock(job, checkpoint, replay, threshold))

    folder = folders.fresh(work_dir, jobs.WORK_DIRS / f"tune_{config.stem}")
    tuning = Tuning(found, output or folder / f"{config.stem}_tuned{config.suffix}", folder / "tuning.png")
    open_host(job.config).adapt(with_nms(job, found.settings["tuned"]), tuning.config)
    summary.plot(found, tuning.plot)
    write_stored(folder / "tuning.json", tuning.as_json())
    return tuning
