"""What importing the plugin alters in MMDetection: `batched_nms` in its callers, and a check on building a model.

mmcv has no registry of NMS types, passes no labels to the NMS, and discards the boxes that it returns. So each module
gets a dispatcher, which runs `ClusterNMS` itself and hands every other call to the module's own function, untouched.

The host drops a key of `test_cfg` that it does not read without a word, so a model that names our types is
checked as it is built.
"""

import sys
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from numbers import Real
from typing import Any, Literal

import torch
from mmengine import Config, DefaultScope
from mmengine.registry import build_functions
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.mmdet import deploy
from ciou_plugin.mmdet.config.report import names_ours, report
from ciou_plugin.mmdet.nms import is_ours, options_of
from ciou_plugin.ops.nms import suppress

WriteBack = Literal["nothing", "boxes", "boxes and scores"]

CALLERS: dict[str, WriteBack] = {
    # These index their own tensors with `keep`, so what the NMS changed has to be written into those tensors.
    "mmdet.models.dense_heads.base_dense_head": "boxes",
    "mmdet.models.dense_heads.rpn_head": "boxes",
    "mmdet.models.dense_heads.rtmdet_ins_head": "boxes",
    "mmdet.models.dense_heads.yolox_head": "boxes",
    "mmdet.utils.large_image": "boxes and scores",
    # These use the rows that are returned.
    "mmdet.models.dense_heads.centernet_head": "nothing",
    "mmdet.models.dense_heads.corner_head": "nothing",
    "mmdet.models.dense_heads.dense_test_mixins": "nothing",
    "mmdet.models.layers.bbox_nms": "nothing",
    "mmdet.models.roi_heads.trident_roi_head": "nothing",
    "mmdet.models.test_time_augs.det_tta": "nothing",
}

# DDQ's calls are left alone, as they select queries, in training too.

# These join detections that have passed a threshold which they do not know. Their lowest score stands in for it.
SECOND_PASSES = ("mmdet.models.test_time_augs.det_tta", "mmdet.utils.large_image")
MMYOLO_CALLER = "mmyolo.models.dense_heads.rtmdet_ins_head"  # rebound only where that toolbox is in use

# While a list is set, each run of our NMS that keeps a box adds its boxes, scores, labels and options. An RPN's do not.
recorded: ContextVar[list[Any] | None] = ContextVar("recorded", default=None)


@dataclass
class Dispatcher:
    """Stands in for one module's `batched_nms`, with the same parameters. `score_thr` is the caller's threshold."""

    stock: Callable[..., tuple[Tensor, Tensor]]
    write_back: WriteBack
    module: str

    def __call__(
        self,
        boxes: Tensor,
        scores: Tensor,
        idxs: Tensor,
        nms_cfg: dict[str, Any] | None,
        class_agnostic: bool = False,
        score_thr: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        if nms_cfg is None or not is_ours(nms_cfg):
            return self.stock(boxes, scores, idxs, nms_cfg, class_agnostic)
        # As in mmcv, the config's `class_agnostic` comes before the caller's.
        options = options_of({"class_agnostic": True, **nms_cfg} if class_agnostic else nms_cfg)
        if score_thr is None:
            score_thr = self._score_threshold(nms_cfg, scores)
        if score_thr is None and options.decay and options.min_score is None and self.module not in CALLERS:
            raise UserError(
                f"A decay needs the score threshold that {self.module} applies, and finds none there: "
                "pass score_thr= to batched_nms, or set min_score in the NMS."
            )
        options = options.for_detector(score_thr)
        kept, final, keep = suppress(boxes, scores, idxs, options)
        if (calls := recorded.get()) is not None and len(keep) and not self.module.endswith("rpn_head"):
            copies = [each.to("cpu", torch.float32, copy=True) for each in (boxes, scores)]
            calls.append([*copies, idxs.long().cpu(), options])
        if self.write_back != "nothing" and options.merge_threshold is not None:
            boxes.index_copy_(0, keep, kept)
        if self.write_back == "boxes and scores":
            scores.index_copy_(0, keep, final)
        return torch.cat((kept, final.unsqueeze(1)), 1), keep

    def _score_threshold(self, nms_cfg: Any, scores: Tensor) -> float | None:
        """The one that the caller has just applied. `batched_nms` is not told it, so it is read in the caller's frame.

        That is the only place where it is sure to be current: scripts set it on a built model, or pass a `cfg`.
        """
        if self.module in SECOND_PASSES:
            return float(scores.min()) if len(scores) else None
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            if frame.f_globals.get("__name__") == self.module:
                names = frame.f_locals
                if isinstance(names.get("score_thr"), Real):
                    return names["score_thr"]
                for cfg in (names.get("cfg"), names.get("test_cfg"), getattr(names.get("self"), "test_cfg", None)):
                    if isinstance(cfg, Mapping) and cfg.get("nms") is nms_cfg:
                        return cfg.get("score_thr")
        return None


_replaced: dict[str, Any] = {}  # each module's own function
_build = build_functions.build_from_cfg  # which MMEngine looks up anew for each model


def _build_checked(cfg: Any, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(cfg, Mapping) and "backbone" in cfg and names_ours(cfg):
        scope = DefaultScope.get_current_instance()
        report(Config({"model": cfg, "default_scope": scope and scope.scope_name})).check()
        if MMYOLO_CALLER in sys.modules:
            install(MMYOLO_CALLER, "boxes")
        return deploy.connect(_build(cfg, *arguments, **keywords))
    return _build(cfg, *arguments, **keywords)


def install(module: str | None = None, write_back: WriteBack = "nothing") -> None:
    """Let MMDetection run `ClusterNMS`, or, given its name, a module of your own that imports `batched_nms`.

    `write_back` names what that module reads from its own inputs at `keep`, instead of from the returned rows.
    """
    if write_back not in CALLERS.values():
        raise UserError(f"write_back is {write_back!r}: choose 'nothing', 'boxes' or 'boxes and scores'.")
    for name, written in (CALLERS if module is None else {module: write_back}).items():
        namespace = vars(import_module(name))
        if "batched_nms" not in namespace:
            raise UserError(f"{name} does not import batched_nms: name the module that calls it.")
        stock = _replaced.setdefault(name, namespace["batched_nms"])
        namespace["batched_nms"] = Dispatcher(stock, written, name)
    if module is None:
        build_functions.build_from_cfg = _build_checked


def uninstall() -> None:
    """Give every module its own function back."""
    build_functions.build_from_cfg = _build
    while _replaced:
        name, stock = _replaced.popitem()
        vars(import_module(name))["batched_nms"] = stock
