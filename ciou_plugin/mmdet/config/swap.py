"""Turning any MMDetection config into one with our loss and NMS: in memory, or as a short file."""

from __future__ import annotations

import os
import re
import textwrap
from pathlib import Path

from mmengine import Config

from ciou_plugin.errors import UserError
from ciou_plugin.files import write_text
from ciou_plugin.hosts.keys import check_options_survive
from ciou_plugin.hosts.protocol import Job, Swap
from ciou_plugin.mmdet.config import swap_loss, swap_nms
from ciou_plugin.mmdet.config.loading import ZOO, config_path, load_config, setting_lines
from ciou_plugin.mmdet.config.parts import dissect
from ciou_plugin.mmdet.config.writing import WIDTH, literal, statements
from ciou_plugin.ops.options import NMSOptions

PLUGIN = "ciou_plugin.mmdet"


def apply_swap(cfg: Config, swap: Swap) -> list[str]:
    """Change a loaded config in place. Returns a line for each change, and for each part that could not be changed.

    Raises UserError, and changes nothing, where the detector takes no part of what was asked.
    """
    if swap == Swap():
        return []
    anatomy = dissect(cfg)
    obstacles = {}
    if swap.loss is not None or swap.loss_weight is not None:
        obstacles["loss"] = swap_loss.obstacle(anatomy, swap.loss)
    if isinstance(swap.nms, NMSOptions):
        obstacles["NMS"] = swap_nms.obstacle(anatomy)
    if obstacles and all(obstacles.values()):
        reasons = ", and ".join(dict.fromkeys(obstacles.values()))
        raise UserError(f"This detector cannot take the {' or the '.join(obstacles)}, as {reasons}: choose another.")

    lines = [f"The {part} stays as it is: {reason}." for part, reason in obstacles.items() if reason]
    if obstacles.get("loss") == "":
        lines += swap_loss.swap_loss(anatomy, swap.loss, swap.loss_weight)
    if isinstance(swap.nms, NMSOptions) and not obstacles["NMS"]:
        lines += swap_nms.swap_nms(cfg, anatomy, swap.nms)
    if swap.nms == "stock" and not swap_nms.obstacle(anatomy):
        lines += swap_nms.restore_nms(cfg, anatomy)
    if lines and obstacles and anatomy.detector.children("rpn_head") and anatomy.detector.children("roi_head"):
        lines.append("The RPN keeps its own loss and NMS.")
    if obstacles:
        _import_plugin(cfg)
    return list(dict.fromkeys(lines)) or ["Nothing to change: the config already has what was asked for."]


def stock_thresholds(cfg: Config) -> tuple[float | None, float | None]:
    """The IoU and the score threshold of the host's own final NMS, also where ours has taken its place."""
    anatomy = dissect(cfg)
    if anatomy.test_cfg is None or swap_nms.obstacle(anatomy):
        return None, None
    return swap_nms.threshold(cfg, anatomy.test_cfg), anatomy.test_cfg.settings.get("score_thr")


def write_adapted(job: Job, output: Path, strict: bool = False) -> list[str]:
    """Write the job as a short config on top of `job.config`. Returns the lines of `apply_swap`."""
    source = config_path(job.config)
    if output.suffix != ".py":
        raise UserError(f"{output} would hold Python: give it a name that ends in .py.")
    if output.resolve() == source.resolve():
        raise UserError(f"{output} is the config to build on: write the new one to another file.")
    cfg = load_config(job.config, job.options)
    base = (load_config(job.config) if job.options else cfg).to_dict()
    before = setting_lines(cfg)
    lines = apply_swap(cfg, job.swap)
    if strict:
        check_options_survive(job.options, before, setting_lines(cfg))
    if source.suffix == ".py" and Config._is_lazy_import(str(source)):
        lines.append("The config is written out whole: a text config cannot build on one that imports its classes.")
        code = list(statements({}, cfg.to_dict()))
    else:
        code = [f"_base_ = {literal(_base_name(job.config, output))}", *statements(base, cfg.to_dict())]
    notes = ["Written by `ciou adapt`.", *(line for line in lines if not line.startswith(("model.", "tta_model.")))]
    comments = [f"# {row}" for note in notes for row in textwrap.wrap(note, WIDTH - 2)]
    write_text(output, "\n".join([*comments, *code, ""]))
    return lines


def _import_plugin(cfg: Config) -> None:
    custom = cfg.get("custom_imports") or {}
    imports = custom.get("imports") or []
    imports = [imports] if isinstance(imports, str) else list(imports)
    if PLUGIN not in imports:
        cfg.custom_imports = {**custom, "imports": [*imports, PLUGIN]}


def _base_name(config: str, output: Path) -> str:
    """How `output` names its base. MMEngine reads a relative name from the file's folder, not the working one."""
    source = config_path(config).absolute()
    if config.startswith("mmdet::") and re.match(r"\w+/", name := source.relative_to(ZOO).as_posix()):
        return f"mmdet::{name}"  # MMEngine takes no other folder names, such as gn+ws
    folder = Path(os.path.normpath(output.absolute())).parent
    if folder != folder.resolve():  # through a link, ".." has two meanings
        return str(source)
    nearby = [ancestor for ancestor in (folder, folder.parent, folder.parent.parent) if ancestor != ancestor.parent]
    return os.path.relpath(source, folder) if any(map(source.is_relative_to, nearby)) else str(source)
