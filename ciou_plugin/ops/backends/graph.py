"""The NMS in standard ONNX operators, for `torch.onnx.export`, `torch.jit.trace` and `torch.export`.

`nms` takes any number of boxes, so it asks Python about no size or value: a trace would keep one image's
answer. New tensors name their dtype, which torch 2.1.0 would otherwise export as float.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ciou_plugin.ops.backends.binding import bind
from ciou_plugin.ops.backends.plain import Kept, Matrix
from ciou_plugin.ops.options import NMSOptions

ROUNDS = 8  # of `fixed_nms`. Each decides one more link of a chain of boxes that suppress each other
UNIT = 32  # pixels. In this unit, the areas in an image of 4,096 x 4,096 fit float16
SMALLEST = 2**-14  # the lowest number that float16 holds in full precision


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
float16_geometry = bind_for_graphs(ratio=lambda part, whole: part / whole.clamp(min=SMALLEST))


def with_spare(rows: Tensor) -> Tensor:
    """One more row, of zeros, so that no layer, reshape, sort or sum ever meets an empty tensor."""
    return torch.cat([rows, rows.new_zeros(1, *map(int, rows.shape[1:]), dtype=rows.dtype)])


def rows_where(wanted: Tensor) -> Tensor:
    return wanted.nonzero().view(-1)


def _stable_order(keys: Tensor) -> Tensor:
    """Rising, with ties by position. ONNX promises that of one TopK, but OpenVINO's does not keep the promise."""
    values, order = keys.sort()
    run = (values > torch.cat([values[:1], values[:-1]])).long().cumsum(0)  # the same for equal keys
    return _at(order, (run * torch.ones_like(order).sum() + order).sort()[1])


def _at(column: Tensor, rows: Tensor) -> Tensor:
    return column.gather(0, rows)  # several times faster than indexing, in ONNX Runtime


def _each_at(columns: Iterable[Tensor], rows: Tensor) -> list[Tensor]:
    return [_at(column, rows) for column in columns]


def _neighbours(x1: Tensor, x2: Tensor, labels: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Pairs of one label, each once, among which are all whose IoU is above `reach`.

    A sweep along x: a box is paired with those that start after it, and early enough to cover `reach` of its width.
    """
    ones = torch.ones_like(labels, dtype=torch.int64)
    events = torch.cat([x1, x2 - 0.99 * reach * (x2 - x1)]).sort()[1]  # the 1% is for rounding and ties
    events = _at(events, _stable_order(_at(torch.cat([labels, labels]), events)))
    is_start = _at(torch.cat([ones, ones - 1]), events)
    boxes = _at(events, rows_where(is_start > 0))  # in the order of the sweep
    started = torch.zeros_like(events).scatter(0, events, is_start.cumsum(0))  # by the time of each event
    first, last = _at(started, boxes), _at(started, boxes + ones.sum())
    counts = _where(_at(x2 > x1, boxes) & (last > first), last - first, 0)

    ends = counts.cumsum(0)
    total: Any = counts.sum()
    if not torch.jit.is_tracing():  # `torch.export` follows a size as a symbol, which must not be negative
        total = total.item()
        torch._check(total >= 0)
    steps = ends.new_zeros(total + 1, dtype=torch.int64)
    owner = steps.scatter_add(0, ends, ones).cumsum(0)[:-1]  # each place in the sweep, `counts` times
    partner = torch.ones_like(owner).cumsum(0) + _at(last - ends - 1, owner)
    return _at(boxes, owner), _at(boxes, partner)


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


def nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions) -> Kept:
    """What `plain.nms` gives, from a list of the pairs that overlap.

    A graph cannot refuse, so it leaves out a negative score that it would weigh.
    """
    rule = options.rule
    labels = with_spare(torch.zeros_like(scores) if labels is None else labels)
    valid = (torch.cat([boxes, scores[:, None]], 1).abs() < math.inf).all(1)
    valid = with_spare(valid & (scores >= 0) if options.weighs_scores else valid)  # the spare row is not
    *edges, scores = (_where(valid, with_spare(column), 0.0) for column in (*boxes.unbind(1), scores))

    i, j = _neighbours(edges[0], edges[2], labels, rule.reach)
    iou = geometry.overlap_of(*geometry.axes(_each_at(edges, i), _each_at(edges, j)))[0]
    i, j, iou = _each_at([i, j, iou], rows_where(iou > rule.reach))
    score_i, score_j = _at(scores, i), _at(scores, j)
    in_order = (score_i > score_j) | ((score_i == score_j) & (i < j))
    i, j = torch.where(in_order, i, j), torch.where(in_order, j, i)
    X = geometry.closeness(*geometry.axes(_each_at(edges, i), _each_at(edges, j)), iou, rule)
    alive = _find_survivors(scores, *_each_at([i, j], rows_where(rule.iou_threshold < X)))

    i, j, iou, X = _each_at([i, j, iou, X], rows_where(_at(alive, i)))
    a, b, final = _each_at(edges, i), _each_at(edges, j), scores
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
    keep = _at(order, rows_where(_at(kept, order)))[: rule.max_num]
    return torch.stack(_each_at(edges, keep), 1), _at(final, keep), keep


def _best_rows(count: int, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's `count` highest scores, falling, with their boxes and labels. An empty row is all 0."""
    if (missing := count - int(scores.shape[1])) > 0:
        boxes = functional.pad(boxes, (0, 0, 0, missing))
        scores, labels = functional.pad(scores, (0, missing)), functional.pad(labels, (0, missing))
    scores, rows = scores.topk(count)
    boxes = boxes.gather(1, rows[..., None].expand(-1, -1, 4))
    return _where(scores[..., None] > 0, boxes, 0.0), scores, labels.gather(1, rows) * (scores > 0)


def fixed_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, options: NMSOptions, candidates: int, cap: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The paper's own Cluster-NMS, on one matrix for each image. It needs no loop, and it holds in float16.

    It goes from (B, N, 4) boxes with (B, N) scores and labels to `cap` rows for each image, by way of the
    best `candidates`. In and out, a row with the score 0 holds nothing.
    """
    boxes = boxes / UNIT
    scores = _where((boxes.abs().sum(2) < math.inf) & (scores > 0), scores, 0.0)
    boxes, scores, labels = _best_rows(candidates, boxes, scores, labels)
    groups = labels * int(not options.class_agnostic)
    rank = groups + torch.arange(candidates)  # if it did not depend on the input, the file would store K x K flags
    paired = (groups[..., None] == groups[:, None]) & (rank[..., None] < rank[:, None])
    edges = boxes.permute(2, 0, 1)
    matrix = Matrix(edges, edges, paired, options.rule, float16_geometry)

    alive = torch.ones_like(scores)
    for _ in range(ROUNDS):
        alive = matrix.spared(alive)
    final = scores * (matrix.decay(alive) if options.decay else alive)
    if options.merge_threshold is not None:
        weights = scores / SMALLEST  # only their ratios count, and low scores must not be clamped
        pull, mass = matrix.merge(weights, weights)
        edges = edges + alive * pull / (1 + mass)

    kept = geometry.high_enough(scores, final, options.rule)
    if options.class_min_scores:
        kept = kept & (final > torch.tensor(options.class_min_scores)[labels])
    return _best_rows(cap, edges.permute(1, 2, 0) * UNIT, _where(kept, final, 0.0), labels)
