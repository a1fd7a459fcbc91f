"""The whole job on generated images: a comparison of a detector that is small enough for a CPU."""

from pathlib import Path
from typing import Any

from ciou_plugin.data import shapes
from ciou_plugin.engine import folders
from ciou_plugin.evaluation.findings import Findings, Overview
from ciou_plugin.experiments.compare.plan import Design
from ciou_plugin.experiments.compare.run import compare
from ciou_plugin.hosts.discovery import load_config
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


def demo(work_dir: Path | None, seeds: int | None, **keywords: Any) -> Findings | Overview:
    config, folder = load_config(RECIPE), work_dir or folders.WORK_DIRS / "demo"
    folders.check_folder(folder)
    Design(seeds if seeds is not None else 1)  # a wrong number is refused before anything is written
    data = folder / "shapes"
    with folders.claiming(folder):
        if not (data / "val.json").exists():  # it is written last
            note(f"Generating images of crowded shapes in {data}")
            shapes.generate(data, size=SIDE)
    return compare(config, data, seeds=seeds, cfg_options=OPTIONS[config.host], work_dir=folder, **keywords)
