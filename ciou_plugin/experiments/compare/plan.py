"""Which models a comparison trains, where each run lives, and which are set against which."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from ciou_plugin.engine.jobs import describe
from ciou_plugin.engine.nms_choice import with_our_nms
from ciou_plugin.engine.workdir import HISTORY, RESULTS
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import Arm, Contrast, Run
from ciou_plugin.hosts.protocol import Job, LossName, Swap
from ciou_plugin.reporting.tables import OURS, STOCK

MAX_SEEDS = 1000
LOSS_TITLES = {
    "giou": "GIoU",
    "ciou": "CIoU",
    "ciou-ungated": "Ungated CIoU",
    "diou": "DIoU",
    "iou": "IoU",
    "original": "Original loss",
}


@dataclass(frozen=True)
class Design:
    """What the user asks for. GIoU and CIoU always take part."""

    seeds: int = 3
    also: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()  # none: the config's own
    amp: bool = False
    threads: int = 1  # for each run. Sums are taken in another order with more, so the count is part of a run

    def __post_init__(self) -> None:
        if not 1 <= self.seeds <= MAX_SEEDS:
            raise UserError(f"--seeds is {self.seeds}: give a number from 1 to {MAX_SEEDS}.")
        if self.threads < 1:
            raise UserError(f"--threads is {self.threads}: give 1 or more.")
        for loss in self.also:
            if loss not in LOSS_TITLES:
                raise UserError(f"--also {loss!r} is not a loss: choose from iou, diou, ciou-ungated and original.")
        for weight in self.weights:
            if not 0 < weight < math.inf:
                raise UserError(f"--loss-weight is {weight}: give a positive number.")


@dataclass(frozen=True)
class Model:
    """One loss at one weight. It is trained and first scored with the stock NMS, then scored with ours."""

    loss: str
    weight: float | None
    stock: Job
    stock_text: str
    ours: Job | None  # None for a detector that has no NMS
    ours_text: str | None

    @property
    def title(self) -> str:
        return LOSS_TITLES[self.loss] + ("" if self.weight is None else f" ×{self.weight:g}")


@dataclass(frozen=True)
class Task:
    """One model on one seed. The folders, relative to the comparison's, are named after all that fixes the result."""

    model: Model
    seed: int
    folder: Path
    ours_folder: Path | None

    @property
    def title(self) -> str:
        return f"{self.model.title}, seed {self.seed}"


def choose_models(job: Job, design: Design) -> list[Model]:
    has_nms = describe(job).nms_threshold is not None
    nms = with_our_nms(job).swap.nms if has_nms else None

    def model(loss: str, weight: float | None) -> Model:
        swap = Swap(None if loss == "original" else cast(LossName, loss), weight)
        stock = replace(job, swap=replace(swap, nms="stock" if has_nms else None))
        ours = replace(job, swap=replace(swap, nms=nms)) if has_nms else None
        return Model(loss, weight, stock, describe(stock).text, ours, describe(ours).text if ours else None)

    losses = [loss for loss in LOSS_TITLES if loss in ("giou", "ciou", *design.also) and loss != "original"]
    weights: Sequence[float | None] = sorted(set(design.weights)) or [None]
    models = [model(loss, weight) for weight in weights for loss in losses]
    if models[0].stock_text == models[1].stock_text:
        raise UserError(f"{job.config} cannot take an IoU loss, so there is none to compare: `ciou adapt` says why.")
    return models + ([model("original", None)] if "original" in design.also else [])


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


def weights_named_in(config_text: str) -> dict[str, str]:
    """A digest of each file of weights on this disk that a config starts from, as its name alone does not fix it."""
    names = re.findall(r"""= ['"](.+\.(?:pth|pt|pkl|ckpt|safetensors))['"]$""", config_text, re.MULTILINE)
    files = [path for name in names if (path := Path(name).expanduser()).is_file()]
    return {f"Weights in {path}": hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def choose_tasks(models: Sequence[Model], seeds: int, facts: Mapping[str, str]) -> list[Task]:
    """Seed after seed. A change of config or of `facts` gives new folders, and leaves the old ones as they are."""
    tasks = []
    for seed in range(seeds):
        for model in models:
            weight = "" if model.weight is None else f"-x{model.weight:g}"
            folder = Path("runs", f"{model.loss}{weight}-seed{seed}-{_digest(model.stock_text, facts)}")
            ours = folder / f"cluster-nms-{_digest(model.ours_text)}" if model.ours else None
            tasks.append(Task(model, seed, folder, ours))
    return tasks


def arms_and_contrasts(models: Sequence[Model], tasks: Sequence[Task]) -> tuple[list[Arm], list[Contrast]]:
    """Each loss against GIoU at its weight, CIoU against the original, each NMS against the other, and both at once."""
    arms: list[Arm] = []
    stock: dict[tuple[str, float | None], int] = {}  # the arm with our NMS comes next
    for model in models:
        own = [task for task in tasks if task.model is model]
        stock[model.loss, model.weight] = len(arms)
        runs = [Run(t.seed, f"{t.folder}/{RESULTS}", f"{t.folder}/{HISTORY}") for t in own]
        arms.append(Arm(model.title, STOCK if model.ours else None, tuple(runs), model.stock_text))
        if model.ours:
            runs = [Run(t.seed, f"{t.ours_folder}/{RESULTS}") for t in own]
            arms.append(Arm(model.title, OURS, tuple(runs), model.ours_text))

    ciou = {weight: arm for (loss, weight), arm in stock.items() if loss == "ciou"}
    contrasts = [
        Contrast("Loss", stock["giou", weight], arm)
        for (loss, weight), arm in stock.items()
        if loss not in ("giou", "original")
    ]
    if ("original", None) in stock:
        contrasts += [Contrast("Loss", stock["original", None], arm) for arm in ciou.values()]
    if models[0].ours:
        contrasts += [Contrast("NMS", arm, arm + 1) for arm in stock.values()]
        contrasts += [Contrast("Loss and NMS", stock["giou", weight], arm + 1) for weight, arm in ciou.items()]
    return arms, contrasts
