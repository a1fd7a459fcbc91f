"""What each loss adds to 1 − IoU.

A kind of `loss_table.KINDS` is two functions here, which every back end finds by their names:

- `KIND_penalty(x, y, iou, union, settings)`. Plain torch differentiates it by autograd.
- `KIND_penalty_grad`, with the same arguments, for the kernels. It gives the penalty's derivatives by IoU, by the
  union, and by the lengths along x and along y. `by_w` is the derivative by w. Compilers share the terms that both use.
"""

import math
from typing import NamedTuple

from torch import absolute, detach, exp, maximum, where
from torch import pow as power

from ciou_plugin.ops.geometry.terms import Axis, Values, aspect_of, aspect_slope, distance_of, ratio

SMALLEST_BASE = 1e-12  # a term below this is 0 at any power, which bounds the gradient of a power below 1
FOCUS_DELTA, FOCUS_LOG_ALPHA = 3.0, math.log(1.9)  # the δ and α that the WIoU paper found best


class ByLengths(NamedTuple):
    """Derivatives by those lengths of an `Axis`."""

    side: Values
    enclosing: Values
    offset: Values


Partials = tuple[Values, Values, ByLengths, ByLengths]  # by IoU, by the union, along x and along y


def raised(term: Values, exponent: Values) -> Values:
    """A term of α-IoU (arXiv 2110.13675), to the power `exponent`, where None stands for 1."""
    if exponent is not None:
        term = term * raised_one_less(term, exponent)
    return term


def raised_grad(by: Values, term: Values, exponent: Values) -> Values:
    """A derivative of `raised(term, exponent)`, from the same derivative of `term`."""
    if exponent is not None:
        by = by * (exponent * raised_one_less(term, exponent))
    return by


def raised_one_less(term: Values, exponent: Values) -> Values:
    small = term < SMALLEST_BASE
    return where(small, 0.0, power(where(small, 1.0, term), exponent - 1.0))


def iou_penalty(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Values:
    return 0.0


def iou_penalty_grad(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Partials:
    return 0.0, 0.0, ByLengths(0.0, 0.0, 0.0), ByLengths(0.0, 0.0, 0.0)


# GIoU (arXiv 1902.09630): the empty share of the enclosing box.


def empty_share(x: Axis, y: Axis, union: Values) -> Values:
    area = x.enclosing * y.enclosing
    return ratio(area - union, area)


def giou_penalty(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Values:
    return raised(empty_share(x, y, union), settings.power)


def giou_penalty_grad(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Partials:
    per_area = ratio(1.0, x.enclosing * y.enclosing)
    by_union = raised_grad(-per_area, empty_share(x, y, union), settings.power)
    by_area = -union * per_area * by_union
    return 0.0, by_union, ByLengths(0.0, by_area * y.enclosing, 0.0), ByLengths(0.0, by_area * x.enclosing, 0.0)


# DIoU (arXiv 1911.08287): D.


def diou_penalty(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Values:
    return raised(distance_of(x, y), settings.power)


def diou_penalty_grad(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Partials:
    D = distance_of(x, y)
    pull = raised_grad(ratio(2.0, x.enclosing * x.enclosing + y.enclosing * y.enclosing), D, settings.power)
    by_x = ByLengths(0.0, -pull * D * x.enclosing, pull * x.offset)
    return 0.0, 0.0, by_x, ByLengths(0.0, -pull * D * y.enclosing, pull * y.offset)


# CIoU (arXiv 2005.03572): D + α · V.


def ciou_penalty(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Values:
    V, alpha = aspect_of(x, y, iou, settings.aspect_gate)
    return diou_penalty(x, y, iou, union, settings) + raised(alpha * V, settings.power)


def ciou_penalty_grad(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Partials:
    by_iou, by_union, by_x, by_y = diou_penalty_grad(x, y, iou, union, settings)
    V, alpha = aspect_of(x, y, iou, settings.aspect_gate)
    by_angle = raised_grad(aspect_slope(x, y, alpha), alpha * V, settings.power)
    turn = ratio(by_angle, x.side * x.side + y.side * y.side)
    by_x = ByLengths(turn * y.side, by_x.enclosing, by_x.offset)
    by_y = ByLengths(-turn * x.side, by_y.enclosing, by_y.offset)
    return by_iou, by_union, by_x, by_y


# EIoU (Efficient IoU, arXiv 2101.08158): D, and each side's error over the enclosing box's side, squared.


def side_error(axis: Axis) -> Values:
    error = axis.side - axis.target_side
    return ratio(error * error, axis.enclosing * axis.enclosing)


def eiou_penalty(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Values:
    sides = raised(side_error(x), settings.power) + raised(side_error(y), settings.power)
    return diou_penalty(x, y, iou, union, settings) + sides


def eiou_along(axis: Axis, of_distance: ByLengths, exponent: Values) -> ByLengths:
    term = side_error(axis)
    pull = raised_grad(ratio(2.0, axis.enclosing * axis.enclosing), term, exponent)
    by_enclosing = of_distance.enclosing - pull * term * axis.enclosing
    return ByLengths(pull * (axis.side - axis.target_side), by_enclosing, of_distance.offset)


def eiou_penalty_grad(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Partials:
    by_iou, by_union, by_x, by_y = diou_penalty_grad(x, y, iou, union, settings)
    return by_iou, by_union, eiou_along(x, by_x, settings.power), eiou_along(y, by_y, settings.power)


# SIoU (arXiv 2205.12740): the mean of a distance cost Δ, which depends on an angle cost Λ, and a shape cost Ω.


def angle_cost(x: Axis, y: Axis) -> Values:
    """Λ: 0 where the centres lie on one row or column, and 1 on a diagonal."""
    return ratio(2.0 * absolute(x.offset * y.offset), x.offset * x.offset + y.offset * y.offset)


def siou_terms(axis: Axis, angle: Values) -> tuple[Values, Values, Values, Values]:
    """ρ, the axis's part of Δ, ω, and the fourth root of its part of Ω."""
    rho = ratio(axis.offset * axis.offset, axis.enclosing * axis.enclosing)
    omega = ratio(absolute(axis.side - axis.target_side), maximum(axis.side, axis.target_side))
    return rho, 1.0 - exp((angle - 2.0) * rho), omega, 1.0 - exp(-omega)


def siou_cost(x: Axis, y: Axis) -> Values:
    angle = angle_cost(x, y)
    of_x, of_y = siou_terms(x, angle), siou_terms(y, angle)
    shape_x, shape_y = of_x[3] * of_x[3], of_y[3] * of_y[3]
    return 0.5 * ((of_x[1] + of_y[1]) + (shape_x * shape_x + shape_y * shape_y))


def siou_penalty(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Values:
    return raised(siou_cost(x, y), settings.power)


def siou_along(axis: Axis, other: Axis, angle: Values, cost: Values, exponent: Values) -> ByLengths:
    rho, apart, omega, root = siou_terms(axis, angle)
    other_terms = siou_terms(other, angle)
    by_angle = -rho * (1.0 - apart) - other_terms[0] * (1.0 - other_terms[1])
    across = absolute(other.offset)
    turn = where(axis.offset > 0.0, across, where(axis.offset < 0.0, -across, 0.0)) - angle * axis.offset
    turn = turn * ratio(1.0, axis.offset * axis.offset + other.offset * other.offset)
    pull = ratio((2.0 - angle) * (1.0 - apart), axis.enclosing * axis.enclosing)
    by_omega = 2.0 * root * root * root * (1.0 - root)
    by_side = ratio(by_omega, maximum(axis.side, axis.target_side))
    by_side = by_side * where(axis.side > axis.target_side, 1.0 - omega, -1.0)
    return ByLengths(
        raised_grad(by_side, cost, exponent),
        raised_grad(-pull * rho * axis.enclosing, cost, exponent),
        raised_grad(pull * axis.offset + by_angle * turn, cost, exponent),
    )


def siou_penalty_grad(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Partials:
    angle, cost = angle_cost(x, y), siou_cost(x, y)
    return 0.0, 0.0, siou_along(x, y, angle, cost, settings.power), siou_along(y, x, angle, cost, settings.power)


# WIoU (Wise-IoU, arXiv 2301.10051): the loss is S · exp(D), with no gradient through the enclosing box.


def attention(x: Axis, y: Axis) -> Values:
    diagonal = detach(x.enclosing * x.enclosing + y.enclosing * y.enclosing)
    return exp(ratio(x.offset * x.offset + y.offset * y.offset, diagonal))


def wiou_penalty(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Values:
    return (1.0 - iou) * (attention(x, y) - 1.0)


def wiou_penalty_grad(x: Axis, y: Axis, iou: Values, union: Values, settings: Values) -> Partials:
    factor = attention(x, y)
    pull = ratio(2.0 * (1.0 - iou) * factor, x.enclosing * x.enclosing + y.enclosing * y.enclosing)
    return 1.0 - factor, 0.0, ByLengths(0.0, 0.0, pull * x.offset), ByLengths(0.0, 0.0, pull * y.offset)


def focus(iou: Values, mean: Values) -> Values:
    """What version 3 multiplies by, with no gradient: β / (δ · α^(β − δ)), where β is S over its running `mean`."""
    S = 1.0 - detach(iou)
    beta = ratio(S, 0.0 * S + mean)
    return beta * (1.0 / FOCUS_DELTA) * exp(-(beta - FOCUS_DELTA) * FOCUS_LOG_ALPHA)
