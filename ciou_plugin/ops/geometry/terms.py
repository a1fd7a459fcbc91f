"""The geometry of a pair of boxes, written once: overlap S, centre distance D and aspect ratio V.

The names are those of Zheng et al., "Enhancing Geometric Factors in Model Learning and Inference for Object
Detection and Instance Segmentation" (arXiv 2005.03572).
"""

import math
from typing import Any, NamedTuple

from torch import absolute, atan, detach, div, maximum, minimum, where

Values = Any  # one number for each pair of boxes
Box = Any  # the four Values x1, y1, x2, y2

# An area below this counts as zero. It stands in for the usual epsilon, which would make results depend on
# scale. Its reciprocal times a side of 1e9 is still finite in float32.
TINY = 1e-24
INFINITY = math.inf
RIGHT_ANGLE = math.pi / 2


class Axis(NamedTuple):
    """The lengths of a box and its target along x or along y. Every term is a function of these."""

    side: Values
    target_side: Values
    shared: Values  # the intersection's side, which is negative where the boxes are apart
    enclosing: Values  # the side of the smallest box that holds both
    offset: Values  # from the target's centre to the box's


def ratio(part: Values, whole: Values) -> Values:
    """part / whole, or 0 with no gradient where the whole is empty."""
    return div(part, where(whole < TINY, INFINITY, whole))


def not_negative(x: Values) -> Values:
    """Keeps NaN, and passes the gradient at 0, so that a flat box can grow."""
    return where(x < 0.0, 0.0, x)


def atan_series(t: Values) -> Values:
    """atan from 0 to 1, within 2e-8, for float32 kernels (Abramowitz and Stegun, 4.4.49)."""
    s = t * t
    tail = 0.1065626393 + s * (-0.0752896400 + s * (0.0429096138 + s * (-0.0161657367 + s * 0.0028662257)))
    return t + t * s * (-0.3333314528 + s * (0.1999355085 + s * (-0.1420889944 + s * tail)))


def collapse_inverted(low: Values, high: Values) -> tuple[Values, Values]:
    """Two opposite edges, both moved to their midpoint if inverted. The box is then empty, and still has its centre."""
    middle, inverted = 0.5 * (low + high), high < low
    return where(inverted, middle, low), where(inverted, middle, high)


def along(low: Values, high: Values, target_low: Values, target_high: Values) -> Axis:
    side, target_side = high - low, target_high - target_low
    shared = minimum(high, target_high) - maximum(low, target_low)
    offset = 0.5 * ((low - target_low) + (high - target_high))
    return Axis(side, target_side, shared, side + target_side - shared, offset)


def axes(a: Box, b: Box) -> tuple[Axis, Axis]:
    return along(a[0], a[2], b[0], b[2]), along(a[1], a[3], b[1], b[3])


def overlap_of(x: Axis, y: Axis) -> tuple[Values, Values]:
    """IoU and the union's area. The paper's S is 1 − IoU."""
    intersection = not_negative(x.shared) * not_negative(y.shared)
    union = x.side * y.side + x.target_side * y.target_side - intersection
    return ratio(intersection, union), union


def distance_of(x: Axis, y: Axis) -> Values:
    """D = ρ² / c²: the distance between the centres over the enclosing box's diagonal, squared."""
    return ratio(x.offset * x.offset + y.offset * y.offset, x.enclosing * x.enclosing + y.enclosing * y.enclosing)


def wider(x: Axis, y: Axis) -> Values:
    """Positive where the box has a wider shape than its target, and negative where it has a taller one."""
    return x.side * y.target_side - x.target_side * y.side


def aspect_angle(x: Axis, y: Axis) -> Values:
    """|atan(w / h) − atan(w_target / h_target)| in right angles, as the angle between the diagonals. 0 for a point."""
    size, dot = absolute(wider(x, y)), x.side * x.target_side + y.side * y.target_side
    steep = size > dot  # then take the complement, so that atan is needed from 0 to 1 only
    angle = atan(ratio(where(steep, dot, size), where(steep, size, dot))) * (1.0 / RIGHT_ANGLE)
    return where(steep, 1.0 - angle, angle)


def aspect_of(x: Axis, y: Axis, iou: Values, gate: Values) -> tuple[Values, Values]:
    """V = (4 / π²) · (atan(w / h) − atan(w_target / h_target))², and its weight α, which carries no gradient."""
    angle = aspect_angle(x, y)
    V = angle * angle
    return V, detach(where(iou >= gate, ratio(V, 1.0 - iou + V), 0.0))


def aspect_slope(x: Axis, y: Axis, alpha: Values) -> Values:
    """The derivative of α · V by atan(w / h)."""
    slope = alpha * aspect_angle(x, y) * (2.0 / RIGHT_ANGLE)
    return where(wider(x, y) < 0.0, -slope, slope)
