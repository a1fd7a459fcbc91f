"""The definitions in docs/api.md, as slow loops in float64. Shares no code with the package."""

import math

import torch


def terms(a, b):
    """IoU, the empty share of the enclosing box, R and v, for two upright boxes with an area."""
    wa, ha, wb, hb = a[2] - a[0], a[3] - a[1], b[2] - b[0], b[3] - b[1]
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = wa * ha + wb * hb - intersection
    wc, hc = max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1])
    rho2 = ((a[0] + a[2] - b[0] - b[2]) / 2) ** 2 + ((a[1] + a[3] - b[1] - b[3]) / 2) ** 2
    v = 4 / math.pi**2 * (math.atan(wb / hb) - math.atan(wa / ha)) ** 2
    return intersection / union, (wc * hc - union) / (wc * hc), rho2 / (wc**2 + hc**2), v


def alpha_of(a, b, gate):
    iou, _, _, v = terms(a, b)
    return v / (1 - iou + v) if iou >= gate and v > 0 else 0.0


def loss(kind, a, b, alpha):
    iou, empty, r, v = terms(a, b)
    return 1 - iou + {"iou": 0, "giou": empty, "diou": r, "ciou": r + alpha * v}[kind]


def losses(kind, pred, target, gate=0.5):
    """Each row's loss, and its gradients by both boxes, from central differences with α held still."""
    values, slopes = [], []
    for a, b in zip(pred.tolist(), target.tolist(), strict=True):
        alpha, step = alpha_of(a, b, gate), 1e-7 * (a[2] - a[0])
        values.append(loss(kind, a, b, alpha))
        for edge in range(8):
            up, down = a + b, a + b
            up[edge] += step
            down[edge] -= step
            slopes.append((loss(kind, up[:4], up[4:], alpha) - loss(kind, down[:4], down[4:], alpha)) / (2 * step))
    slopes = torch.tensor(slopes, dtype=torch.float64).view(-1, 8)
    return torch.tensor(values, dtype=torch.float64), slopes[:, :4], slopes[:, 4:]


def nms(
    boxes,
    scores,
    labels=None,
    *,
    iou_threshold=0.5,
    criterion="ciou",
    beta=1.0,
    decay=None,
    sigma=0.2,
    decay_beta=0.6,
    decay_threshold=0.35,
    min_score=None,
    merge_threshold=None,
    merge_power=1.0,
    max_num=None,
):
    boxes, scores = boxes.tolist(), scores.tolist()
    labels = [0] * len(scores) if labels is None else labels.tolist()
    order = sorted(range(len(scores)), key=lambda i: (-scores[i], i))
    if min_score is None:
        min_score = 0.001 if decay else -math.inf
    final, merged, suppressed = list(scores), list(boxes), set()
    for place, i in enumerate(order):
        if i in suppressed:
            continue
        group = [(scores[i] ** merge_power, boxes[i])]
        for j in order[place + 1 :]:
            if labels[j] != labels[i]:
                continue
            iou, _, r, v = terms(boxes[i], boxes[j])
            x = iou if criterion == "iou" else iou - r**beta
            x -= alpha_of(boxes[i], boxes[j], 0.5) * v if criterion == "ciou" else 0
            if x > iou_threshold:
                suppressed.add(j)
            if decay == "excess":
                final[j] *= math.exp(-((max(0, iou - decay_threshold) / (1 - decay_threshold)) ** 2) / sigma)
            elif decay:
                final[j] *= min(1, math.exp(-(iou**2) / sigma) + (r**decay_beta if decay == "distance" else 0))
            if merge_threshold is not None and x > merge_threshold:
                group.append(((scores[j] * x) ** merge_power, boxes[j]))
        if mass := sum(weight for weight, _ in group):
            merged[i] = [sum(weight * box[edge] for weight, box in group) / mass for edge in range(4)]
    keep = [i for i in order if final[i] > min_score and (decay or i not in suppressed)]
    keep = sorted(keep, key=lambda i: (-final[i], i))[:max_num]
    return (
        torch.tensor([merged[i] for i in keep], dtype=torch.float64).view(-1, 4),
        torch.tensor([final[i] for i in keep], dtype=torch.float64),
        torch.tensor(keep, dtype=torch.int64),
    )
