"""Non-maximum suppression that knows centre distance and aspect ratio, with score decay and box merging."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops import backends
from ciou_plugin.ops.checks import check_choice, check_fraction
from ciou_plugin.ops.inputs import as_tensor, check_box_list, check_tensor, packed, remembered, working_dtype
from ciou_plugin.ops.options import MAX_BOXES, NMSOptions

_is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)  # from torch 2.7
_checked_options = remembered(NMSOptions)
Array = Tensor | np.ndarray
Function = TypeVar("Function", bound=Callable[..., Any])


class NMSResult(NamedTuple):
    """Rows in order of falling final score. `keep` indexes the input. Tensors, or arrays if the boxes were one."""

    boxes: Any
    scores: Any
    keep: Any


class MulticlassResult(NamedTuple):
    """One image's detections, best first. `boxes` are x1, y1, x2, y2, and `keep` indexes the image's N rows."""

    boxes: Any
    scores: Any
    labels: Any
    keep: Any


def _takes_options(function: Function) -> Function:
    """Spell out `**options` as the fields of `NMSOptions`, for `help()` and for completion."""
    signature = inspect.signature(function)
    own = {name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}
    options = [each for name, each in inspect.signature(NMSOptions).parameters.items() if name not in own]
    vars(function)["__signature__"] = signature.replace(parameters=[*own.values(), *options])
    return function


@_takes_options
def cluster_nms(boxes: Array, scores: Array, labels: Array | None = None, **options: Any) -> NMSResult:
    """Greedy NMS within each label, which is the fixed point of Cluster-NMS, and its variants (arXiv 2005.03572).

    Boxes are taken in order of falling score, with ties to the lower index. A row that holds NaN or an
    infinity is left out. The inputs are not changed, and the outputs carry no gradient.

    Args:
        boxes: (N, 4), as x1, y1, x2, y2. With a NumPy array here, the results are arrays too.
        scores: (N,). Decay and merging refuse negative scores.
        labels: (N,) numbers of any size. Boxes act only on those of the same label. None is one label for all.
        iou_threshold: A box survives unless its X with an earlier survivor is above this.
        criterion: X is IoU ("iou"), IoU − D^beta ("diou") or IoU − D^beta − α·V ("ciou").
        beta: See `criterion`.
        decay: Instead of dropping boxes, each survivor multiplies the later scores by exp(−IoU² / sigma) ("overlap"),
            or by that plus D^decay_beta, up to 1 ("distance"). "excess" is "overlap" with IoU counted from
            `decay_threshold` on: max(0, IoU − decay_threshold) / (1 − decay_threshold).
        sigma: See `decay`.
        decay_beta: See `decay`.
        decay_threshold: See `decay`.
        min_score: Only boxes whose final score is above this are returned. None is 0.001 with decay, or else no cut.
        merge_threshold: Each survivor becomes the mean of itself and the later boxes whose X is above this, weighted by
            (score · X)^merge_power.
        merge_power: See `merge_threshold`.
        max_num: The most boxes to return.
        class_agnostic: Whether boxes of different labels act on each other.
        class_min_scores: One more cut on the final score for each label 0, 1, 2, ... It comes before `max_num`.

    Returns:
        `boxes`, `scores` and `keep`, sorted by final score, with ties to the lower index.

    Example:
        >>> kept, new_scores, keep = cluster_nms(boxes, scores, labels, min_score=0.05, **RECIPE_OPTIONS)
    """
    found = suppress(as_tensor(boxes), as_tensor(scores), as_tensor(labels), _checked_options(options))
    return NMSResult(*map(Tensor.numpy, found)) if isinstance(boxes, np.ndarray) else found


@_takes_options
def multiclass_cluster_nms(
    boxes: Array,
    scores: Array,
    *,
    score_threshold: float = 0.05,
    max_num: int | None = 100,
    box_format: str = "xyxy",
    multi_label: bool = True,
    **options: Any,
) -> list[MulticlassResult]:
    """Threshold the class scores, run `cluster_nms` and cap the result, for each image of a batch.

    Args:
        boxes: (B, N, 4). With a NumPy array here, the results are arrays too.
        scores: (B, N, C) probabilities, with no column for the background.
        score_threshold: Only scores above this enter the NMS. Unless `min_score` is set, only they come out.
        max_num: The most detections for an image, or None for no limit.
        box_format: "xyxy" for corners, or "cxcywh" for centre and size.
        multi_label: Whether a box may stand for each class that passes the threshold, or only for its best one.
        **options: Those of `cluster_nms`, with the same defaults.

    Example:
        >>> [found] = multiclass_cluster_nms(boxes[None], class_scores[None], **RECIPE_OPTIONS)
    """
    score_threshold = check_fraction("score_threshold", score_threshold)
    check_choice("box_format", box_format, ("xyxy", "cxcywh"))
    checked = _checked_options({**options, "max_num": max_num}).for_detector(score_threshold)
    batch_boxes, batch_scores = as_tensor(boxes), as_tensor(scores)
    _quietly(_check_batch, batch_boxes, batch_scores)

    results = []
    for image_boxes, image_scores in zip(batch_boxes.detach().unbind(), batch_scores.detach().unbind(), strict=True):
        rows, labels, passing = _above(image_scores, score_threshold, multi_label)
        candidates = image_boxes[rows]
        if box_format == "cxcywh":
            centre, size = candidates.to(working_dtype(candidates, candidates)).split(2, 1)
            candidates = torch.cat([centre - 0.5 * size, centre + 0.5 * size], 1)
        kept, final, keep = suppress(candidates, passing, labels, checked)
        if not _is_recorded() and any(best > 1.01 for best in final[:1].tolist()):
            raise UserError(
                f"scores has values up to {final[0]:g}, but must be probabilities: apply the sigmoid first."
            )
        found = kept, final, labels[keep], rows[keep]
        results.append(MulticlassResult(*(map(Tensor.numpy, found) if isinstance(boxes, np.ndarray) else found)))
    return results


def _above(scores: Tensor, threshold: float, multi_label: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, classes and values of the (N, C) scores that pass. Few rows have any, so those are found first."""
    if scores.dtype is torch.float32 and not _is_recorded():
        best = scores.view(torch.int32).amax(1).view(torch.float32)  # twice as fast, and positive floats sort as bits
    else:
        best = scores.amax(1)
    rows = (~(best <= threshold)).nonzero()[:, 0]  # a NaN must not hide its row's other classes
    scores = scores.index_select(0, rows)
    if not multi_label:
        best, labels = scores.max(1)
        return rows, labels, best
    among, labels = (scores > threshold).nonzero().unbind(1)
    return rows[among], labels, scores.flatten()[among * scores.shape[1] + labels]


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions) -> NMSResult:
    """`cluster_nms` with options that are already checked."""
    if backends.is_compiling() and not _is_recorded():  # the output's size depends on the data, so the graph ends
        return torch.compiler.disable(suppress)(boxes, scores, labels, options)
    groups = None if options.class_agnostic else labels
    if _is_recorded():
        from ciou_plugin.ops.backends import graph

        _quietly(_check_inputs, boxes, scores, labels)
        found = _converted(graph.nms, boxes, scores, groups, options)
    elif _is_ready(boxes, scores, labels):
        found = _run(boxes, scores, groups, options)
    else:
        _check_inputs(boxes, scores, labels)
        if (count := boxes.shape[0]) > MAX_BOXES:
            raise UserError(f"{count:,} boxes are more than the NMS takes ({MAX_BOXES:,}): drop the lowest scores.")
        if groups is not None and groups.is_floating_point():  # equal numbers have equal bits, once -0.0 is 0.0
            groups = groups.detach() + 0.0
            groups = groups.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[groups.element_size()])
        found = _converted(_run, boxes, scores, groups, options)
    return _cut_by_class(found, labels, options) if options.class_min_scores else found


def _is_ready(boxes: Tensor, scores: Tensor, labels: Tensor | None) -> bool:
    """Whether the inputs are as the CPU's kernel reads them. Checking and converting take a fifth of a small NMS."""
    return (
        type(boxes) is type(scores) is type(labels) is Tensor
        and boxes.dtype is scores.dtype is torch.float32
        and labels.dtype is torch.int64
        and boxes.layout is scores.layout is labels.layout is torch.strided
        and boxes.is_cpu and scores.is_cpu and labels.is_cpu
        and boxes.is_contiguous() and scores.is_contiguous() and labels.is_contiguous()
        and not (boxes.requires_grad or scores.requires_grad)
        and scores.ndim == labels.ndim == 1
        and (count := scores.numel()) == labels.numel() <= MAX_BOXES
        and boxes.shape == (count, 4)
    )  # fmt: skip


def _run(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions) -> NMSResult:
    found = backends.choose("nms", boxes, scores, labels)(boxes, scores, labels, options)
    if found is None:
        raise UserError(
            "scores has negative values, which decay and merging cannot weigh: pass probabilities, not logits."
        )
    return NMSResult(*found)


def _converted(run: Any, boxes: Tensor, scores: Tensor, labels: Any, options: NMSOptions) -> NMSResult:
    """What `run` gives for inputs of any dtype and layout, in the inputs' own dtypes."""
    boxes, scores, dtype = boxes.detach(), scores.detach(), working_dtype(boxes, scores)
    if labels is not None:
        labels = packed(labels, working_dtype(labels, labels) if labels.is_floating_point() else torch.int64)
    kept, final, keep = run(packed(boxes, dtype), packed(scores, dtype), labels, options)

    def like(given: Tensor, result: Tensor, changed_by: object) -> Tensor:
        if given.is_floating_point():
            return packed(result, given.dtype)
        return given[keep] if changed_by is None else result  # merged or decayed integers have fractions

    return NMSResult(like(boxes, kept, options.merge_threshold), like(scores, final, options.decay), keep)


def _cut_by_class(found: NMSResult, labels: Tensor | None, options: NMSOptions) -> NMSResult:
    """Each class's cut, and then the cap, which `options.rule` has kept from the back end."""
    cuts, scores = options.class_min_scores or (), found.scores
    if labels is None or not (_is_recorded() or torch.isin(labels, torch.arange(len(cuts)).to(labels)).all()):
        raise UserError(
            f"class_min_scores has cuts for the labels 0 to {len(cuts) - 1}, but the boxes have others or "
            "none: give one cut for each class."
        )
    limits = _quietly(torch.tensor, cuts, dtype=working_dtype(scores, scores), device=scores.device)
    passes = scores > limits.gather(0, labels.long().gather(0, found.keep))
    rows = passes.nonzero().view(-1)[: options.max_num]
    return NMSResult(*(column.index_select(0, rows) for column in found))


def _is_recorded() -> bool:
    """Whether a tracer or an exporter is making a graph, which must then hold for other inputs too."""
    return torch.jit.is_tracing() or _is_exporting()


def _quietly(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """For checks of shapes and new constants, of which a tracer would warn that its graph does not repeat them."""
    if not torch.jit.is_tracing():
        return function(*arguments, **keywords)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return function(*arguments, **keywords)


def _check_inputs(boxes: Tensor, scores: Tensor, labels: Tensor | None) -> None:
    check_box_list("boxes", boxes)
    columns = {"scores": scores} if labels is None else {"scores": scores, "labels": labels}
    for name, column in columns.items():
        check_tensor(name, column, boxes)
        if column.shape != (boxes.shape[0],):
            raise UserError(f"{name} has shape {tuple(column.shape)}, but must be ({len(boxes)},): one for each box.")


def _check_batch(boxes: Tensor, scores: Tensor) -> None:
    check_tensor("boxes", boxes)
    check_tensor("scores", scores, boxes)
    if boxes.ndim != 3 or boxes.shape[2] != 4:
        raise UserError(
            f"boxes has shape {tuple(boxes.shape)}, but must be (B, N, 4): for one image, pass boxes[None]."
        )
    if scores.ndim != 3 or scores.shape[:2] != boxes.shape[:2] or scores.shape[2] == 0:
        raise UserError(
            f"scores has shape {tuple(scores.shape)}, but must be ({boxes.shape[0]}, {boxes.shape[1]}, C): "
            "a score for each box and class."
        )
