"""The one file that alters MMDetection: it rebinds `batched_nms` in the modules that import it.

mmcv has no registry of NMS types, passes no labels to the NMS, and discards the boxes that it returns. So each module
gets a dispatcher, which runs `ClusterNMS` itself and hands every other call to the module's own function, untouched.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.mmdet.candidates import watcher
from ciou_plugin.mmdet.nms import from_config, is_ours

WriteBack = Literal["nothing", "boxes", "boxes and scores"]

SITES: dict[str, WriteBack] = {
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

LEFT_ALONE = {
    "mmdet.models.detectors.ddq_detr": "selects queries, in training too",
    "mmdet.models.layers.transformer.ddq_detr_layers": "selects queries, in training too",
    "mmdet.evaluation.metrics.dump_odvg_results": "has its NMS type written into the code",
}


@dataclass
class Dispatcher:
    """Stands in for one module's `batched_nms`, with the same parameter names."""

    stock: Callable[..., tuple[Tensor, Tensor]]
    write_back: WriteBack

    def __call__(
        self, boxes: Tensor, scores: Tensor, idxs: Tensor, nms_cfg: dict[str, Any] | None, class_agnostic: bool = False
    ) -> tuple[Tensor, Tensor]:
        if watcher.report is not None:
            watcher.report(boxes, scores, idxs, nms_cfg, class_agnostic)
        if nms_cfg is None or not is_ours(nms_cfg):
            return self.stock(boxes, scores, idxs, nms_cfg, class_agnostic)
        nms = from_config(nms_cfg)
        kept, final, keep = nms(boxes, scores, idxs, class_agnostic)
        if self.write_back != "nothing" and nms.options.merge_threshold is not None:
            boxes.index_copy_(0, keep, kept)
        if self.write_back == "boxes and scores":
            scores.index_copy_(0, keep, final)
        return torch.cat((kept, final.unsqueeze(1)), 1), keep


_installed: dict[str, Dispatcher] = {}


def install(module: str | None = None, write_back: WriteBack = "nothing") -> None:
    """Let MMDetection run `ClusterNMS`, or, given its name, a module of your own that imports `batched_nms`.

    `write_back` names what that module reads from its own inputs at `keep`, instead of from the returned rows.
    """
    if write_back not in SITES.values():
        raise UserError(f"write_back is {write_back!r}: choose 'nothing', 'boxes' or 'boxes and scores'.")
    for name, written in (SITES if module is None else {module: write_back}).items():
        namespace = vars(import_module(name))
        if "batched_nms" not in namespace:
            raise UserError(f"{name} does not import batched_nms: name the module that calls it.")
        stock = _installed[name].stock if name in _installed else namespace["batched_nms"]
        namespace["batched_nms"] = _installed[name] = Dispatcher(stock, written)


def uninstall() -> None:
    """Give every module its own function back."""
    while _installed:
        name, dispatcher = _installed.popitem()
        vars(import_module(name))["batched_nms"] = dispatcher.stock
