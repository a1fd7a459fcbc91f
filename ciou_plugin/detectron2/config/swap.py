"""From a job to its config: loading it, applying the command line's options, and swapping the loss and the NMS."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ciou_plugin.detectron2.config.base import Config, Site
from ciou_plugin.detectron2.config.lazy import PythonConfig
from ciou_plugin.detectron2.config.loading import config_path
from ciou_plugin.detectron2.config.yacs import YamlConfig
from ciou_plugin.detectron2.loss import ASPECT_GATE
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.protocol import Job, Swap
from ciou_plugin.ops.options import NMSOptions

# The weight of an IoU loss in place of smooth L1, and where it was published.
PUBLISHED_WEIGHTS = {
    "rpn": (2.0, "Detectron2's mask_rcnn_R_50_FPN_1x_giou"),
    "roi": (10.0, "Detectron2's mask_rcnn_R_50_FPN_1x_giou"),
    "dense": (1.0, "torchvision's retinanet_resnet50_fpn_v2"),
}


@contextmanager
def as_user_error(subject: str, fix: str) -> Iterator[None]:
    """Around host code that runs on the user's input, and raises all sorts of errors where that is wrong."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error.args[0] if isinstance(error, KeyError) else error).split()).rstrip(".!")
        raise UserError(f"{subject} ({cause[:300] or type(error).__name__}): {fix}.") from error


def open_config(job: Job) -> Config:
    path = config_path(job.config)
    with as_user_error(f"Detectron2 cannot load {job.config}", "fix the config"):
        is_lazy = path.suffix == ".py" or b"_target_:" in path.read_bytes()  # LazyConfig.save writes YAML
        config = PythonConfig(job.config) if is_lazy else YamlConfig(job.config)
    for option in job.options:
        _apply_option(config, option)
    config.changes.clear()
    with as_user_error(f"Detectron2 cannot use {job.config}", "fix the config or its options"):
        if job.swap != Swap():
            config.changes.extend(_apply_swap(config, job.swap))
        config.check()
        config.sites()
        config.settings()
    return config


def _apply_option(config: Config, option: str) -> None:
    key, _, text = option.partition("=")
    with as_user_error(f"The option {option} cannot be applied", "give a value of the type that the key has"):
        try:
            config.apply_option(key, text)
        except KeyError:
            keys = {name.lower(): name for name in (line.partition(" = ")[0] for line in config.lines())}
            close = difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0.75)
            fix = f"did you mean {keys[close[0]]}?" if close else "check its spelling."
            raise UserError(f"{Path(config.source).name} has no key {key}: {fix}") from None


def _apply_swap(config: Config, swap: Swap) -> list[str]:
    """Returns remarks on what was chosen, and on what could not be done."""
    sites = config.sites()
    heads = [site for site in sites if site.role != "rpn"]
    changes_loss = swap.loss is not None or swap.loss_weight is not None
    wanted = sites if changes_loss else heads
    remarks = [
        f"{site.component.__name__} keeps its own loss and NMS, as it is neither a stock class for upright boxes nor "
        "derived from one in ciou_plugin.detectron2."
        for site in wanted
        if site.ours is None
    ]
    if not any(site.ours for site in wanted) and (changes_loss or swap.nms != "stock"):
        why = remarks[-1] if remarks else f"its model has no {'box loss or ' * changes_loss}final NMS of a known kind."
        raise UserError(f"{Path(config.source).name} cannot be adapted: {why}")
    if not heads and isinstance(swap.nms, NMSOptions):
        remarks.append("The NMS is left as it is: this model has only the RPN's, whose scores are logits.")
    for site in wanted:
        if site.ours is not None:
            # A weight that is asked for is the detection head's. The RPN takes it only where it is the whole model.
            remarks += _swap_site(site, swap, swap.loss_weight if site in heads or not heads else None)
    return list(dict.fromkeys(remarks))


def _swap_site(site: Site, swap: Swap, weight: float | None) -> list[str]:
    remarks, nms = [], swap.nms if site.role != "rpn" else None
    if not site.is_ours and (swap.loss is not None or weight is not None or isinstance(nms, NMSOptions)):
        site.use_ours()
        if site.loss == "ciou" and swap.loss is None:
            site.set_aspect_gate(0.0)  # which is Detectron2's own CIoU, so training stays as it was
        if site.role != "rpn" and nms is None:
            site.set_nms(None)
    if swap.loss is not None:
        site.set_loss(swap.loss.removesuffix("-ungated"))
        if swap.loss.startswith("ciou"):
            site.set_aspect_gate(ASPECT_GATE if swap.loss == "ciou" else 0.0)
        if weight is None and site.loss == "smooth_l1":
            weight, source = PUBLISHED_WEIGHTS[site.role]
            remarks.append(
                f"{site.ours.__name__}: in place of smooth L1, the loss weight is {weight:g}, as in {source}."
            )
    if weight is not None:
        site.set_weight(float(weight))
    if nms is not None and site.is_ours:
        site.set_nms(nms.reaching(site.score_threshold) if isinstance(nms, NMSOptions) else None)
    return remarks
