"""The NMS for `torch.onnx.export`, `torch.jit.trace` and `torch.export`, on a list of the pairs that overlap.

Nothing here asks Python about a size or a value, as a trace would keep one image's answer. New tensors name
their dtype, which torch 2.1.0 would otherwise export as float.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ciou_plugin.ops.backends.binding import bind
from ciou_plugin.ops.options import NMSOptions


def _where(mask: Tensor, a: Any, b: Any) -> Tensor:
    """torch 2.1 exports a Python number in `where` as a double, which runtimes refuse beside floats."""
    like = a if isinstance(a, Tensor) else b
    a, b = (each if isinstance(each, Tensor) else like.new_full((), each, dtype=like.dtype) for each in (a, b))
    return torch.where(mask, a, b)


bind_for_graphs = partial(
    bind,
    atan=lambda t: t.float().atan().to(t.dtype),  # ONNX Runtime has none for doubles
    not_negative=torch.relu,
    power=lambda x, exponent: x if exponent == 1 else x.pow(exponent),
    where=_where,
)
geometry = bind_for_graphs()


def _stable_order(keys: Tensor) -> Tensor:
    """Rising, with ties by position. ONNX promises that of one TopK, but OpenVINO's does not keep the promise."""
    values, order = keys.sort()
    run = (values > torch.cat([values[:1], values[:-1]])).long().cumsum(0)  # the same for equal keys
    return _at(order, (run * torch.ones_like(order).sum() + order).sort()[1])


def _at(column: Tensor, rows: Tensor) -> Tensor:
    return column.gather(0, rows)  # several times faster than indexing, in ONNX Runtime


def _select(mask: Tensor, *columns: Tensor) -> list[Tensor]:
    rows = mask.nonzero().view(-1)
    return [_at(column, rows) for column in columns]


def _boxes_at(edges: list[Tensor], rows: Tensor) -> list[Tensor]:
    return [_at(edge, rows) for edge in edges]


def _neighbours(x1: Tensor, x2: Tensor, labels: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Pairs of one label, each once, among which are all whose IoU is above `reach`.

    A sweep along x: a box is paired with those that start after it, and early enough to cover `reach` of its width.
    """
    ones = torch.ones_like(labels, dtype=torch.int64)
    events = torch.cat([x1, x2 - 0.99 * reach * (x2 - x1)]).sort()[1]  # the 1% is for rounding and ties
    events = _at(events, _stable_order(_at(torch.cat([labels, labels]), events)))
    is_start = _at(torch.cat([ones, ones - 1]), events)
    [boxes] = _select(is_start > 0, events)  # in the order of the sweep
    started = torch.zeros_like(events).scatter(0, events, is_start.cumsum(0))  # by the time of each event
    first, last = _at(started, boxes), _at(started, boxes + ones.sum())
    counts = _where(_at(x2 > x1, boxes) & (last > first), last - first, 0)

    ends = counts.cumsum(0)
    steps = ends.new_zeros(_size(counts.sum()) + 1, dtype=torch.int64)
    owner = steps.scatter_add(0, ends, ones).cumsum(0)[:-1]  # each place in the sweep, `counts` times
    partner = torch.ones_like(owner).cumsum(0) + _at(last - ends - 1, owner)
    return _at(boxes, owner), _at(boxes, partner)


def _size(count: Tensor) -> Any:
    """A tracer follows a size as a tensor, and `torch.export` as a symbol that is known not to be negative."""
    if torch.jit.is_tracing():
        return count
    size = count.item()
    torch._check(size >= 0)
    return size


def _round(alive: Tensor, earlier: Tensor, later: Tensor) -> Tensor:
    """Of Cluster-NMS, in which only the survivors so far suppress. `alive` holds 0 or 1."""
    return (torch.zeros_like(alive).scatter_add(0, later, alive.gather(0, earlier)) == 0).to(alive.dtype)


def _repeat_rounds(before: Tensor, alive: Tensor, earlier: Tensor, later: Tensor) -> Tensor:
    while bool((alive - before).abs().sum() > 0):
        before, alive = alive, _round(alive, earlier, later)
    return alive


def _find_survivors(like: Tensor, earlier: Tensor, later: Tensor) -> Tensor:
    """Rounds until nothing changes, as a loop that stays in the graph."""
    before, alive = torch.zeros_like(like, dtype=torch.float32), torch.ones_like(like, dtype=torch.float32)
    if torch.jit.is_tracing():
        return torch.jit.script(_repeat_rounds)(before, alive, earlier, later) > 0
    _, alive = torch.while_loop(  # type: ignore[attr-defined, unused-ignore]
        lambda before, alive: (alive - before).abs().sum() > 0,
        lambda before, alive: (alive.clone(), _round(alive, earlier, later)),
        (before, alive),
    )
    return alive > 0


def nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions) -> tuple[Tensor, Tensor, Tensor]:
    """What `plain.nms` gives. A graph cannot refuse, so it leaves out a negative score that it would weigh."""
    rule = options.rule
    labels = torch.zeros_like(scores) if labels is None else labels
    valid = (torch.cat([boxes, scores[:, None]], 1).abs() < math.inf).all(1)
    if options.weighs_scores:
        valid = valid & (scores >= 0)
    boxes, scores, labels, valid = (  # one more row, which is not valid, so that no sort or sum is ever of nothing
        torch.cat([each, each.new_zeros(1, *shape, dtype=each.dtype)])
        for each, shape in ((boxes, [4]), (scores, []), (labels, []), (valid, []))
    )
    edges, scores = list(_where(valid[:, None], boxes, 0.0).unbind(1)), _where(valid, scores, 0.0)

    i, j = _neighbours(edges[0], edges[2], labels, rule.reach)
    iou = geometry.overlap_of(*geometry.axes(_boxes_at(edges, i), _boxes_at(edges, j)))[0]
    i, j, iou = _select(iou > rule.reach, i, j, iou)
    score_i, score_j = _at(scores, i), _at(scores, j)
    in_order = (score_i > score_j) | ((score_i == score_j) & (i < j))
    i, j = torch.where(in_order, i, j), torch.where(in_order, j, i)
    X = geometry.closeness(*geometry.axes(_boxes_at(edges, i), _boxes_at(edges, j)), iou, rule)
    alive = _find_survivors(scores, *_select(rule.iou_threshold < X, i, j))

    i, j, iou, X = _select(_at(alive, i), i, j, iou, X)
    a, b, final = _boxes_at(edges, i), _boxes_at(edges, j), scores
    if options.decay is not None:
        final = scores.scatter_reduce(0, j, geometry.decay_factor(*geometry.axes(a, b), iou, rule), "prod")
    if options.merge_threshold is not None:
        weight = geometry.merge_weight(X, _at(scores, i), _at(scores, j), rule)
        mass = torch.ones_like(scores).scatter_add(0, i, weight)
        pulls = [torch.zeros_like(scores).scatter_add(0, i, weight * (to - at)) for at, to in zip(a, b, strict=True)]
        edges = [edge + pull / mass for edge, pull in zip(edges, pulls, strict=True)]

    kept = valid & geometry.high_enough(scores, final, rule)
    kept = kept if options.decay else kept & alive
    order = _stable_order(-final)
    keep = _select(_at(kept, order), order)[0][: rule.max_num]
    return torch.stack(_boxes_at(edges, keep), 1), _at(final, keep), keep
