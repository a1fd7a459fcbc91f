"""Which models a comparison trains, and which are set against which."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.hosts.config import Config
from ciou_plugin.hosts.swap import BASELINE_LOSS, DEFAULT_LOSS
from ciou_plugin.ops.checks import check_counts
from ciou_plugin.ops.loss_table import parse_loss

MAX_SEEDS = 1000
ORIGINAL = "original"  # the loss that the config has


@dataclass(frozen=True)
class Design:
    """The keywords of `compare` that say what is trained, and how."""

    seeds: int = 3
    first_seed: int = 0
    precision: float | None = None  # in points of AP
    max_seeds: int | None = None
    also: tuple[str, ...] = ()
    loss_weight: tuple[float, ...] = ()  # none: the config's own
    amp: bool = False
    threads: int = 1  # for each run. Sums are taken in another order with more, so the count is part of a run
    jobs: int | None = None
    device: str | None = None
    split: str = "val"

    def __post_init__(self) -> None:
        if self.precision is None and self.max_seeds is not None:
            raise UserError("`max_seeds` has no effect without `precision`: add that, or give `seeds`.")
        if self.precision is not None and not 0 < self.precision < 100:
            raise UserError(f"`precision` is {self.precision}: give a half-width in points of AP, such as 0.5.")
        check_counts(1, MAX_SEEDS, seeds=self.seeds, threads=self.threads)
        check_counts(self.seeds, MAX_SEEDS, max_seeds=self.max_seeds)
        check_counts(0, 10**9, first_seed=self.first_seed)
        check_counts(jobs=self.jobs)


class Model(NamedTuple):
    """One row of the table. Where `ours` is set, `config` has the stock NMS, and its checkpoint is scored with both."""

    title: str
    name: str  # for its folders
    config: Config
    ours: Config | None = None

    @property
    def configs(self) -> list[Config]:
        return [self.config, self.ours] if self.ours else [self.config]


class Plan(NamedTuple):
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


def _loss_models(config: Config, losses: Sequence[str], weight: float | None = None) -> list[Model]:
    """One for each loss that gives another config. Its title has the settings that are not its name's own."""
    models: dict[str, Model] = {}
    for loss in losses:
        own, named = config.swapped(loss=loss, loss_weight=weight), parse_loss(loss)
        last, usual = own.detector.losses[-1].loss, parse_loss(loss.split("(")[0]).settings
        settings = {**(last.settings if last else {}), **named.settings}
        kept = [f"{key}={value}" for key, value in settings.items() if (key, value) not in usual.items()]
        title = f"{named.title} ({', '.join(kept)})" if kept else named.title
        title = loss if title in (model.title for model in models.values()) else title
        name = loss.rpartition(":")[2]
        title, name = (title, name) if weight is None else (f"{title} ×{weight:g}", f"{name}-x{weight:g}")
        models.setdefault(own.text, Model(title, name, own))
    return list(models.values())


def _of_losses(config: Config, design: Design) -> Plan:
    """Each loss against GIoU at its weight and against the original, each NMS against the other, and both at once."""
    losses = [BASELINE_LOSS, DEFAULT_LOSS, *(loss for loss in design.also if loss.lower() != ORIGINAL)]
    weights: Sequence[float | None] = sorted(set(design.loss_weight)) or [None]
    models = [model for weight in weights for model in _loss_models(config, losses, weight)]
    count = len(models) // len(weights)
    pairs = [(at - at % count, at) for at in range(len(models)) if at % count]
    against = list(pairs)
    if ORIGINAL in map(str.lower, design.also):
        against += [(len(models), at) for _, at in pairs]
        models.append(Model("Original loss", ORIGINAL, config))
    step = 2 if config.detector.final else 1  # a model with our NMS comes after the same with the stock one
    contrasts = [Contrast("Loss", step * baseline, step * at) for baseline, at in against]
    if config.detector.final:
        models = [Model(model.title, model.name, *model.config.nms_pair()) for model in models]
        contrasts += [Contrast("NMS", 2 * at, 2 * at + 1) for at in range(len(models))]
        contrasts += [Contrast("Loss and NMS", 2 * baseline, 2 * at + 1) for baseline, at in pairs]
    others = "CIoU" if count == 2 else f"{count - 1} losses"
    return Plan(f"{others} against GIoU: {config.path.stem}", models, contrasts, [])


def _of_configs(configs: Sequence[Config], design: Design) -> Plan:
    """Each config against the first. A loss in `also` makes one more row of the first."""
    if design.loss_weight or ORIGINAL in map(str.lower, design.also):
        flag = "`loss_weight`" if design.loss_weight else "The original loss"
        raise UserError(f"{flag} has no effect with several configs, which are trained as they are: drop it.")
    names = short_names([config.source for config in configs])
    models = [Model(name, name, config) for name, config in zip(names, configs, strict=True)]
    models += [each._replace(title=f"{names[0]} with {each.title}") for each in _loss_models(configs[0], design.also)]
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


def short_names(sources: Sequence[str]) -> list[str]:
    """The files' stems, with as much more of their paths as tells them apart."""
    paths = [Path(each).resolve() if Path(each).exists() else Path(each) for each in sources]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"{twice[0]} is named twice: name each once, or save a changed config under a name of its own.")
    forms = [
        [*("/".join(path.with_suffix("").parts[-depth:]) for depth in (1, 2)), path.name, str(path)] for path in paths
    ]
    return [next(form for form in own if sum(form in other for other in forms) == 1) for own in forms]
