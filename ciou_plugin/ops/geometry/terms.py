"""The geometry of a pair of boxes, written once: overlap S, centre distance D and aspect ratio V.

The names are those of Zheng et al., "Enhancing Geometric Factors in Model Learning and Inference for Object Detection
and Instance Segmentation" (arXiv 2005.03572).
"""

from __future__ import annotations

import math
from typing import Any

from torch import absolute, atan, detach, div, maximum, minimum, where

Values = Any  # one number for each pair of boxes
Box = Any  # the four Values x1, y1, x2, y2

# An area below this counts as zero. It stands in for the usual epsilon, which would make results depend on scale.
# Its reciprocal times a side of 1e9 is still finite in float32.
TINY = 1e-24
RIGHT_ANGLE = math.pi / 2


def ratio(part: Values, whole: Values) -> Values:
    """part / whole, or 0 where the whole is empty. The inner `where` keeps 0 / 0 out of autograd."""
    empty = whole < TINY
    return where(empty, 0.0, div(part, where(empty, 1.0, whole)))


def not_negative(x: Values) -> Values:
    """Keeps NaN, and passes the gradient at 0, so that a flat box can grow."""
    return where(x < 0.0, 0.0, x)


def atan_series(t: Values) -> Values:
    """atan from 0 to 1, within 2e-8, for float32 kernels (Abramowitz and Stegun, 4.4.49)."""
    s = t * t
    tail = 0.1065626393 + s * (-0.0752896400 + s * (0.0429096138 + s * (-0.0161657367 + s * 0.0028662257)))
    return t + t * s * (-0.3333314528 + s * (0.1999355085 + s * (-0.1420889944 + s * tail)))


def collapse_inverted(a: Box) -> Box:
    """The box with each inverted side shrunk to its midpoint. It is then empty, and still has its centre."""
    x, y = 0.5 * (a[0] + a[2]), 0.5 * (a[1] + a[3])
    flip_x, flip_y = a[2] < a[0], a[3] < a[1]
    return where(flip_x, x, a[0]), where(flip_y, y, a[1]), where(flip_x, x, a[2]), where(flip_y, y, a[3])


def sides(a: Box) -> tuple[Values, Values]:
    return a[2] - a[0], a[3] - a[1]


def shared_sides(a: Box, b: Box) -> tuple[Values, Values]:
    """Of the intersection. Negative along an axis on which the boxes are apart."""
    return minimum(a[2], b[2]) - maximum(a[0], b[0]), minimum(a[3], b[3]) - maximum(a[1], b[1])


def enclosing_sides(a: Box, b: Box) -> tuple[Values, Values]:
    return maximum(a[2], b[2]) - minimum(a[0], b[0]), maximum(a[3], b[3]) - minimum(a[1], b[1])


def centre_offset(a: Box, b: Box) -> tuple[Values, Values]:
    return 0.5 * ((a[0] - b[0]) + (a[2] - b[2])), 0.5 * ((a[1] - b[1]) + (a[3] - b[3]))


def aspect_angle(a: Box, b: Box) -> Values:
    """atan(w_a / h_a) − atan(w_b / h_b) in right angles, as the angle between the diagonals. 0 for a point."""
    wa, ha = sides(a)
    wb, hb = sides(b)
    cross, dot = wa * hb - wb * ha, wa * wb + ha * hb
    size = absolute(cross)
    steep = size > dot  # then take the complement, so that atan is needed from 0 to 1 only
    angle = atan(ratio(where(steep, dot, size), where(steep, size, dot))) * (1.0 / RIGHT_ANGLE)
    angle = where(steep, 1.0 - angle, angle)
    return where(cross < 0.0, -angle, angle)


def overlap(a: Box, b: Box) -> tuple[Values, Values]:
    """IoU and the union's area. The paper's S is 1 − IoU."""
    wa, ha = sides(a)
    wb, hb = sides(b)
    w, h = shared_sides(a, b)
    intersection = not_negative(w) * not_negative(h)
    union = wa * ha + wb * hb - intersection
    return ratio(intersection, union), union


def distance(a: Box, b: Box) -> Values:
    """D = ρ² / c²: the distance between the centres over the enclosing box's diagonal, squared."""
    x, y = centre_offset(a, b)
    w, h = enclosing_sides(a, b)
    return ratio(x * x + y * y, w * w + h * h)


def aspect(a: Box, b: Box, iou: Values, gate: Values) -> tuple[Values, Values]:
    """V = (4 / π²) · (atan(w_a / h_a) − atan(w_b / h_b))², and its weight α, which carries no gradient."""
    angle = aspect_angle(a, b)
    V = angle * angle
    return V, detach(where(iou >= gate, ratio(V, 1.0 - iou + V), 0.0))
