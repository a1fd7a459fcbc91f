"""What the NMS asks of a pair of boxes, and of a score. `rule` is an `options.Rule`."""

from torch import exp, where
from torch import pow as power

from ciou_plugin.ops.geometry.terms import Axis, Values, aspect_of, distance_of, ratio
from ciou_plugin.ops.options import BY_CIOU, BY_IOU, DISTANCE_DECAY

CRITERION_GATE = 0.5  # the IoU from which the criterion counts the aspect ratio


def closeness(x: Axis, y: Axis, iou: Values, rule: Values) -> Values:
    """X, which the NMS holds against its thresholds: IoU, IoU − D^β, or IoU − D^β − α · V. Never above IoU."""
    X = iou
    if rule.criterion != BY_IOU:
        X = X - power(distance_of(x, y), rule.beta)
    if rule.criterion == BY_CIOU:
        V, alpha = aspect_of(x, y, iou, CRITERION_GATE)
        X = X - alpha * V
    return X


def decay_factor(x: Axis, y: Axis, iou: Values, rule: Values) -> Values:
    """What a survivor multiplies a later box's score by. Exactly 1 up to `decay_threshold`, which is 0 in the paper."""
    excess, span = iou - rule.decay_threshold, 1.0 - rule.decay_threshold
    factor = exp(excess * excess * (-1.0 / (rule.sigma * span * span)))
    if rule.decay == DISTANCE_DECAY:
        factor = factor + power(distance_of(x, y), rule.decay_beta)
    return where((excess > 0.0) & (factor < 1.0), factor, 1.0)


def merge_weight(X: Values, survivors_score: Values, score: Values, rule: Values) -> Values:
    """Of a later box in a survivor's mean, where the survivor itself weighs 1."""
    return power(where(rule.merge_threshold < X, X * ratio(score, survivors_score), 0.0), rule.merge_power)


def high_enough(score: Values, decayed: Values, rule: Values) -> Values:
    """Whether a box may be returned, given its score before and after any decay."""
    return (decayed > rule.min_score) | ((decayed >= score) & (decayed > rule.min_undecayed_score))
