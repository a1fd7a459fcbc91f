"""Which models a comparison trains, and which are set against which."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.hosts.config import Config
from ciou_plugin.hosts.swap import BASELINE_LOSS, DEFAULT_LOSS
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
    device: str | None = None
    max_dets: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.seeds <= MAX_SEEDS:
            raise UserError(f"`seeds` is {self.seeds}: give a number from 1 to {MAX_SEEDS}.")
        if self.threads < 1:
            raise UserError(f"`threads` is {self.threads}: give 1 or more.")
        if "" in self.also:
            raise UserError(f"`also` has an empty name: choose from {', '.join(LOSSES)}, or name a registered loss.")
        for weight in self.weights:
            if not 0 < weight < math.inf:
                raise UserError(f"`loss_weight` is {weight}: give a positive number.")

    @property
    def losses(self) -> list[str]:
        """Those of `also`, once each."""
        return list(dict.fromkeys(name.lower() if name.lower() in (*LOSSES, ORIGINAL) else name for name in self.also))


@dataclass(frozen=True)
class Model:
    """One row of the table. Where `ours` is set, `config` has the stock NMS, and its checkpoint is scored with both."""

    title: str
    name: str  # for its folders
    config: Config
    ours: Config | None = None

    @property
    def configs(self) -> list[Config]:
        return [self.config, self.ours] if self.ours else [self.config]


@dataclass(frozen=True)
class Plan:
    title: str
    models: list[Model]
    contrasts: list[Contrast]  # between the models' configs, counted in order
    remarks: list[str]


def make_plan(configs: Sequence[Config], design: Design) -> Plan:
    """For one config, a comparison of losses and NMS. For several, one of the configs as they are."""
    plan = _of_losses(configs[0], design) if len(configs) == 1 else _of_configs(configs, design)
    for key in configs[0].option_keys:
        keeping = [model.title for model in plan.models if any(key not in each.lost_options for each in model.configs)]
        if not keeping:
            plan.models[0].config.checked()
        if len(keeping) < len(plan.models):
            plan.remarks.append(f"The option {key} applies only to {', '.join(keeping)}.")
    return plan


def _title(loss: str, config: Config) -> str:
    """It names the settings that a row keeps from the config, since they make it another loss than the usual one."""
    if loss not in LOSSES:
        return "Original loss" if loss == ORIGINAL else loss
    usual, found = LOSSES[loss], [head.loss for head in config.detector.losses if head.loss and not head.rpn]
    kept = {key: value for each in found for key, value in each.settings.items() if usual.settings.get(key) != value}
    return f"{usual.title} ({', '.join(f'{key}={value}' for key, value in kept.items())})" if kept else usual.title


def _with_loss(config: Config, loss: str, weight: float | None = None) -> Config:
    return config.swapped(loss=None if loss == ORIGINAL else loss, loss_weight=weight)


def _of_losses(config: Config, design: Design) -> Plan:
    """Each loss against GIoU at its weight, CIoU against the original, each NMS against the other, and both at once."""
    losses = [loss for loss in dict.fromkeys([BASELINE_LOSS, DEFAULT_LOSS, *design.losses]) if loss != ORIGINAL]
    weights: Sequence[float | None] = sorted(set(design.weights)) or [None]
    rows = [(loss, weight) for weight in weights for loss in losses] + [(ORIGINAL, None)] * (ORIGINAL in design.losses)
    has_nms, models = config.detector.final is not None, []
    for loss, weight in rows:
        own = _with_loss(config, loss, weight)
        title = _title(loss, own)
        title, name = (title, loss) if weight is None else (f"{title} ×{weight:g}", f"{loss}-x{weight:g}")
        models.append(Model(title, name, *own.nms_pair() if has_nms else [own]))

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
    return Plan(f"{others} against GIoU: {config.path.stem}", models, contrasts, [])


def _of_configs(configs: Sequence[Config], design: Design) -> Plan:
    """Each config against the first. A loss in `also` makes one more row of the first."""
    if design.weights or ORIGINAL in design.losses:
        flag = "`loss_weight`" if design.weights else "The original loss"
        raise UserError(f"{flag} has no effect with several configs, which are trained as they are: drop it.")
    names = _row_names([config.source for config in configs])
    models = [Model(name, name, config) for name, config in zip(names, configs, strict=True)]
    also = [(loss, _with_loss(configs[0], loss)) for loss in design.losses]
    models += [Model(f"{names[0]} with {_title(loss, config)}", loss, config) for loss, config in also]
    detectors = {model.title: model.config.detector for model in models}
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
    return Plan(f"{others} against {names[0]}", models, contrasts, remarks)


def _row_names(configs: Sequence[str]) -> list[str]:
    """The files' stems, with as much more of their paths as tells them apart."""
    paths = [Path(config).resolve() if Path(config).is_file() else Path(config) for config in configs]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"{twice[0]} is named twice: name each config once.")
    forms = [
        [*("/".join(path.with_suffix("").parts[-depth:]) for depth in (1, 2)), path.name, str(path)] for path in paths
    ]
    return [next(form for form in own if sum(form in other for other in forms) == 1) for own in forms]
