"""Which models a comparison trains, and which are set against which."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ciou_plugin.engine.jobs import describe
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.hosts.keys import refuse_lost_options
from ciou_plugin.hosts.protocol import Description, Job
from ciou_plugin.hosts.swap import BASELINE_LOSS, DEFAULT_LOSS, paired
from ciou_plugin.ops.loss_table import LOSSES

MAX_SEEDS = 1000
ORIGINAL = "original"  # the loss that the config has


@dataclass(frozen=True)
class Design:
    """What the user asks for."""

    seeds: int = 3
    also: tuple[str, ...] = ()  # names in the table of losses, or of losses that are registered in the host
    weights: tuple[float, ...] = ()  # none: the config's own
    amp: bool = False
    threads: int = 1  # for each run. Sums are taken in another order with more, so the count is part of a run

    def __post_init__(self) -> None:
        if not 1 <= self.seeds <= MAX_SEEDS:
            raise UserError(f"--seeds is {self.seeds}: give a number from 1 to {MAX_SEEDS}.")
        if self.threads < 1:
            raise UserError(f"--threads is {self.threads}: give 1 or more.")
        if "" in self.also:
            raise UserError(f"--also has an empty name: choose from {', '.join(LOSSES)}, or name a registered loss.")
        for weight in self.weights:
            if not 0 < weight < math.inf:
                raise UserError(f"--loss-weight is {weight}: give a positive number.")

    @property
    def losses(self) -> list[str]:
        """Those of `also`, once each."""
        return list(dict.fromkeys(name.lower() if name.lower() in (*LOSSES, ORIGINAL) else name for name in self.also))


@dataclass(frozen=True)
class Model:
    """One row of the table. Where `ours` is set, `job` has the stock NMS, and its checkpoint is scored with both."""

    title: str
    name: str  # for its folders
    job: Job
    ours: Job | None = None

    @property
    def jobs(self) -> list[Job]:
        return [self.job, self.ours] if self.ours else [self.job]


@dataclass(frozen=True)
class Plan:
    title: str
    models: list[Model]
    contrasts: list[Contrast]  # between the models' jobs, counted in order
    remarks: list[str]
    about: Mapping[Job, Description]


def _described(jobs: Sequence[Job]) -> dict[Job, Description]:
    """This refuses a loss that is unknown, or that the detector cannot take."""
    return {job: describe(job) for job in jobs}


def make_plan(jobs: Sequence[Job], design: Design) -> Plan:
    """For one config, a comparison of losses and NMS. For several, one of the configs as they are."""
    plan = _of_losses(jobs[0], design) if len(jobs) == 1 else _of_configs(jobs, design)
    for key in jobs[0].option_keys:
        keeping = [
            model.title for model in plan.models if any(key not in plan.about[j].lost_options for j in model.jobs)
        ]
        if not keeping:
            refuse_lost_options([key])
        if len(keeping) < len(plan.models):
            plan.remarks.append(f"--cfg-options {key} applies only to {', '.join(keeping)}.")
    return plan


def _title(loss: str, about: Description) -> str:
    """It names the settings that a row keeps from the config, since they make it another loss than the usual one."""
    if loss not in LOSSES:
        return "Original loss" if loss == ORIGINAL else loss
    usual, found = LOSSES[loss], [site.loss for site in about.detector.losses if site.loss and not site.rpn]
    kept = {key: value for each in found for key, value in each.settings.items() if usual.settings.get(key) != value}
    return f"{usual.title} ({', '.join(f'{key}={value}' for key, value in kept.items())})" if kept else usual.title


def _with_loss(job: Job, loss: str, weight: float | None = None) -> Job:
    return job.swapped(loss=None if loss == ORIGINAL else loss, loss_weight=weight)


def _of_losses(job: Job, design: Design) -> Plan:
    """Each loss against GIoU at its weight, CIoU against the original, each NMS against the other, and both at once."""
    losses = [loss for loss in dict.fromkeys([BASELINE_LOSS, DEFAULT_LOSS, *design.losses]) if loss != ORIGINAL]
    weights: Sequence[float | None] = sorted(set(design.weights)) or [None]
    rows = [(loss, weight) for weight in weights for loss in losses] + [(ORIGINAL, None)] * (ORIGINAL in design.losses)
    detector = describe(job).detector
    has_nms = detector.final is not None
    models: list[Model] = []
    about: dict[Job, Description] = {}
    for loss, weight in rows:
        own = _with_loss(job, loss, weight)
        swaps = paired(detector, own.swap) if has_nms else [own.swap]
        arms = [replace(job, swap=swap) for swap in swaps]
        about |= _described(arms)
        title = _title(loss, about[arms[0]])
        title, name = (title, loss) if weight is None else (f"{title} ×{weight:g}", f"{loss}-x{weight:g}")
        models.append(Model(title, name, *arms))

    arm = {row: at * (1 + has_nms) for at, row in enumerate(rows)}  # the arm with our NMS comes next
    contrasts = [
        Contrast("Loss", arm[BASELINE_LOSS, weight], arm[loss, weight]) for weight in weights for loss in losses[1:]
    ]
    if (ORIGINAL, None) in arm:
        contrasts += [Contrast("Loss", arm[ORIGINAL, None], arm[DEFAULT_LOSS, weight]) for weight in weights]
    if has_nms:
        contrasts += [Contrast("NMS", at, at + 1) for at in arm.values()]
        contrasts += [Contrast("Loss and NMS", arm[BASELINE_LOSS, w], arm[DEFAULT_LOSS, w] + 1) for w in weights]
    others = "CIoU" if len(losses) == 2 else f"{len(losses) - 1} losses"
    return Plan(f"{others} against GIoU: {Path(job.config).stem}", models, contrasts, [], about)


def _of_configs(jobs: Sequence[Job], design: Design) -> Plan:
    """Each config against the first. A loss in `also` makes one more row of the first."""
    if design.weights or ORIGINAL in design.losses:
        flag = "--loss-weight" if design.weights else "--also original"
        raise UserError(f"{flag} has no effect with several configs, which are trained as they are: drop it.")
    names = _row_names([job.config for job in jobs])
    models = [Model(name, name, job) for name, job in zip(names, jobs, strict=True)]
    also = [(loss, _with_loss(jobs[0], loss)) for loss in design.losses]
    about = _described([*jobs, *(job for _, job in also)])
    models += [Model(f"{names[0]} with {_title(loss, about[job])}", loss, job) for loss, job in also]
    detectors = {model.title: about[model.job].detector for model in models}
    remarks = []
    for words, values in (
        ("score thresholds", {title: each.min_score or each.score_threshold for title, each in detectors.items()}),
        ("caps on detections", {title: each.cap for title, each in detectors.items()}),
    ):
        if len(set(values.values())) > 1:
            listed = ", ".join(f"{title} {'none' if value is None else value}" for title, value in values.items())
            remarks.append(f"The configs' {words} differ ({listed}), which by itself moves AP and AR.")
    others = models[1].title if len(models) == 2 else f"{len(models) - 1} models"
    contrasts = [Contrast("Results", 0, at) for at in range(1, len(models))]
    return Plan(f"{others} against {names[0]}", models, contrasts, remarks, about)


def _row_names(configs: Sequence[str]) -> list[str]:
    """The files' stems, with as much more of their paths as tells them apart."""
    paths = [Path(config).resolve() if Path(config).is_file() else Path(config) for config in configs]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"{twice[0]} is named twice: name each config once.")
    forms = [
        [*("/".join(path.with_suffix("").parts[-depth:]) for depth in (1, 2)), path.name, str(path)] for path in paths
    ]
    return [next(form for form in own if sum(form in other for other in forms) == 1) for own in forms]
