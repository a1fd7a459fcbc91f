"""The whole job on generated images: a comparison of a detector that is small enough for a CPU."""

from __future__ import annotations

from pathlib import Path

from ciou_plugin.data import shapes
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.engine import folders, jobs
from ciou_plugin.evaluation.findings import Findings
from ciou_plugin.experiments.compare.plan import Design
from ciou_plugin.experiments.compare.run import train_and_compare
from ciou_plugin.hosts.discovery import host_name, open_host, resolve
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.progress import note

RECIPE = "small_ciou"
SIDE = 128
# The shapes are small and easy, so the recipes take them at their own size, and for fewer steps.
OPTIONS = {
    "mmdet": (
        f"train_dataloader.dataset.pipeline.2.scale=({SIDE},{SIDE})",
        f"val_dataloader.dataset.pipeline.1.scale=({SIDE},{SIDE})",
        f"test_dataloader.dataset.pipeline.1.scale=({SIDE},{SIDE})",
        "train_cfg.max_iters=400",
        "train_cfg.val_interval=100",
    ),
    "detectron2": (f"INPUT.MIN_SIZE_TRAIN=({SIDE},)", f"INPUT.MIN_SIZE_TEST={SIDE}"),
}


def demo(work_dir: Path | None, seeds: int, at_once: int | None) -> Findings:
    config, design = resolve(RECIPE), Design(seeds=seeds)
    open_host(config)  # before any file is written, in case no host is installed
    folder = work_dir or jobs.WORK_DIRS / "demo"
    folders.check_folder(folder)
    data = folder / "shapes"
    with folders.claiming(folder):
        if not (data / "val.json").exists():  # it is written last
            note(f"Generating images of crowded shapes in {data}")
            shapes.generate(data, size=SIDE)
    return train_and_compare([Job(config, OPTIONS[host_name(config)])], DataSpec(data), design, folder, at_once)
