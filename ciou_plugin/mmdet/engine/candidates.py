"""Recording the boxes that enter a model's final NMS, so that other settings can be tried without the network."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.protocol import Candidates
from ciou_plugin.mmdet.dispatch import watcher
from ciou_plugin.mmdet.families import HEADS, OWNERS, family_of

# Every head with an NMS calls one of these for each image, and skips the NMS itself when it has no candidates.
PER_IMAGE = ("_predict_by_feat_single", "_bbox_post_process")
NOTHING = Candidates(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))


@contextmanager
def recording(model: nn.Module) -> Iterator[list[Candidates]]:
    """Collect a `Candidates` for each image that `model` predicts, from the stock NMS or ours, never the RPN's.

    The model must run its `test_cfg.nms`. Raises UserError where the detections do not follow from one final NMS.
    """
    head, test_cfg = _final_head(model)
    is_capped = family_of(type(head), HEADS).capped
    limits = [is_capped and test_cfg.get("max_per_img"), test_cfg["nms"].get("max_num")]
    max_num = min((limit for limit in limits if limit and limit > 0), default=None)
    calls: list[Candidates] = []

    def report(scale: tuple, boxes: Tensor, scores: Tensor, labels: Tensor, nms_cfg: Any, agnostic: bool) -> None:
        if agnostic and not nms_cfg.get("class_agnostic"):
            raise UserError("This head's code makes its NMS class-agnostic: set class_agnostic=True in its nms.")
        calls[-1] = Candidates(_copy(boxes), _copy(scores), _copy(labels, torch.int64), max_num, scale)

    def one_image(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if watcher.report is not None:  # one of these methods has called the other
            return method(*args, **kwargs)
        given = inspect.signature(method).bind(*args, **kwargs)
        given.apply_defaults()
        # Detectors with masks run the NMS at the network's scale, and map boxes to the image afterwards.
        x, y = (1, 1) if given.arguments["rescale"] else given.arguments["img_meta"].get("scale_factor", (1, 1))
        calls.append(NOTHING)
        watcher.report = partial(report, (1 / float(x), 1 / float(y)))
        try:
            return method(*args, **kwargs)
        finally:
            watcher.report = None

    def one_batch(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, samples = len(calls), method(*args, **kwargs)
        if len(calls) == before and not any(len(sample.pred_instances) for sample in samples):
            calls.extend([NOTHING] * len(samples))  # with no proposals in the batch, the head is never reached
        if len(calls) != before + len(samples):
            raise UserError(f"{type(head).__name__} does not run one NMS for each image: choose another detector.")
        return samples

    wrappers = [(model, "predict", one_batch), *((head, name, one_image) for name in PER_IMAGE if hasattr(head, name))]
    with ExitStack() as undo:
        for part, name, wrapper in wrappers:
            setattr(part, name, partial(wrapper, getattr(part, name)))
            undo.callback(delattr, part, name)
        yield calls


def _copy(values: Tensor, dtype: torch.dtype = torch.float32) -> np.ndarray:
    return values.detach().to("cpu", dtype, copy=True).numpy()


def _final_head(model: Any) -> tuple[Any, Any]:
    """The head that runs the final NMS, and the `test_cfg` that it is given."""

    def refusal(part: Any, reason: str, fix: str = "choose a detector that ends in one NMS") -> UserError:
        return UserError(f"The NMS cannot be replayed, as {type(part).__name__} {reason}: {fix}.")

    owner = getattr(model, "roi_head", model)
    for part in (model, owner):
        if reason := family_of(type(part), OWNERS).no_replay:
            raise refusal(part, reason)
    if (head := getattr(owner, "bbox_head", None)) is None:
        raise refusal(model, "has no box head")
    if getattr(head, "with_score_voting", False):
        raise refusal(head, "moves its boxes after the NMS", "set model.bbox_head.score_voting=False")
    return head[-1] if isinstance(head, nn.ModuleList) else head, (head if owner is model else owner).test_cfg
