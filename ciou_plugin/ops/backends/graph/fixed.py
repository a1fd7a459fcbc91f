"""The paper's own Cluster-NMS, on one K x K matrix for each image. It needs no loop, and it holds in float16."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ciou_plugin.ops.backends.graph.nms import bind_for_graphs
from ciou_plugin.ops.backends.plain import Matrix
from ciou_plugin.ops.options import NMSOptions

ROUNDS = 8  # each decides one more link of a chain of boxes that suppress each other
UNIT = 32  # pixels. In this unit, the areas in an image of 4,096 x 4,096 fit float16
SMALLEST = 2**-14  # the lowest number that float16 holds in full precision

geometry = bind_for_graphs(ratio=lambda part, whole: part / whole.clamp(min=SMALLEST))


def best_rows(count: int, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's `count` highest scores, falling, with their boxes and labels. An empty row is all 0."""
    if (missing := count - int(scores.shape[1])) > 0:
        boxes = functional.pad(boxes, (0, 0, 0, missing))
        scores, labels = functional.pad(scores, (0, missing)), functional.pad(labels, (0, missing))
    scores, rows = scores.topk(count)
    boxes = boxes.gather(1, rows[..., None].expand(-1, -1, 4))
    return geometry.where(scores[..., None] > 0, boxes, 0.0), scores, labels.gather(1, rows) * (scores > 0)


def nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, options: NMSOptions, candidates: int, cap: int
) -> tuple[Tensor, Tensor, Tensor]:
    """From (B, N, 4) boxes with (B, N) scores and labels to `cap` rows for each image, by way of the best
    `candidates`. In and out, a row with the score 0 holds nothing.
    """
    boxes = boxes / UNIT
    scores = geometry.where((boxes.abs().sum(2) < math.inf) & (scores > 0), scores, 0.0)
    boxes, scores, labels = best_rows(candidates, boxes, scores, labels)
    groups = labels * int(not options.class_agnostic)
    rank = groups + torch.arange(candidates)  # if it did not depend on the input, the file would store K x K flags
    paired = (groups[..., None] == groups[:, None]) & (rank[..., None] < rank[:, None])
    edges = boxes.permute(2, 0, 1)
    matrix = Matrix(edges, edges, paired, options.rule, geometry)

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
    return best_rows(cap, edges.permute(1, 2, 0) * UNIT, geometry.where(kept, final, 0.0), labels)
