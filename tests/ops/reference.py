"""The definitions in docs/losses.md, as slow loops in float64. Shares no code with the package."""

import math

import torch


def terms(a, b):
    """IoU, the empty share of the enclosing box, R and v, for two axis-aligned boxes with an area."""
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


def loss(kind, a, b, held=None, aspect_gate=0.5, power=1, version=3, mean=None):
    """What carries no gradient is taken from the pair of boxes `held`. WIoU is version 1 unless it gets a `mean`."""
    held = held or (a, b)
    iou, empty, D, V = terms(a, b)
    sides = [(a[at + 2] - a[at], b[at + 2] - b[at]) for at in (0, 1)]
    dx, dy = ((a[at] + a[at + 2] - b[at] - b[at + 2]) / 2 for at in (0, 1))
    cw, ch = enclosing(a, b)
    if kind == "wiou":
        beta = mean and (1 - terms(*held)[0]) / mean
        gain = beta / (3 * 1.9 ** (beta - 3)) if mean and version == 3 else 1
        return gain * (1 - iou) * math.exp((dx**2 + dy**2) / math.hypot(*enclosing(*held)) ** 2)
    angle = math.sin(2 * math.atan2(abs(dy), abs(dx)))
    apart = sum(1 - math.exp(-(2 - angle) * rho) for rho in ((dx / cw) ** 2, (dy / ch) ** 2))
    shape = sum((1 - math.exp(-abs(ours - theirs) / max(ours, theirs))) ** 4 for ours, theirs in sides)
    penalties = {
        "iou": [],
        "giou": [max(empty, 0) * (empty > 1e-12)],
        "diou": [D],
        "ciou": [D, alpha_of(*held, aspect_gate) * V],
        "eiou": [D, ((sides[0][0] - sides[0][1]) / cw) ** 2, ((sides[1][0] - sides[1][1]) / ch) ** 2],
        "siou": [(apart + shape) / 2],
    }
    return 1 - iou**power + sum(penalty**power for penalty in penalties[kind])


def enclosing(a, b):
    return max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1])


def losses(kind, pred, target, **settings):
    """Each row's loss, and its gradients by both boxes, from central differences."""
    rows, values, grads = list(zip(pred.tolist(), target.tolist(), strict=True)), [], []
    settings.setdefault("mean", sum(1 - terms(a, b)[0] for a, b in rows) / len(rows))
    for a, b in rows:
        step = 1e-7 * (a[2] - a[0])
        values.append(loss(kind, a, b, **settings))
        for edge in range(8):
            up, down = a + b, a + b
            up[edge] += step
            down[edge] -= step
            above, below = (loss(kind, each[:4], each[4:], (a, b), **settings) for each in (up, down))
            grads.append((above - below) / (2 * step))
    grads = torch.tensor(grads, dtype=torch.float64).view(-1, 8)
    return torch.tensor(values, dtype=torch.float64), grads[:, :4], grads[:, 4:]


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
