"""From more than 8 bits a value to 8. The rule looks at one image alone, so it is the same wherever that is read."""

from __future__ import annotations

import math

import numpy as np

FULL_SCALES = (2**8, 2**10, 2**12, 2**14, 2**16)  # cameras store their 10, 12 or 14 bits in 16
STRAY = 1e-4  # the share of values at either end, such as hot pixels, that has no say
FEWEST_LEVELS = 32
SAMPLE = 2**20


def to_8_bits(values: np.ndarray, no_data: float = math.nan) -> np.ndarray:
    """Scale by the smallest usual range that holds the values: 0 to 1 for floats, or 8, 10, 12, 14 or 16 bits.

    Values that fit none, or would keep few grey levels, as in thermal pictures, are stretched from least to greatest.
    NaN and `no_data` are black.
    """
    whole = values.dtype.kind != "f"
    step = math.isqrt(values.size // SAMPLE) + 1
    sample = values[::step, ::step].ravel()
    sample = sample[np.isfinite(sample) & (sample != no_data)]
    if not len(sample):
        return np.zeros(values.shape, np.uint8)
    stray = int(STRAY * len(sample))
    low, high = map(float, np.partition(sample, (stray, -1 - stray))[[stray, -1 - stray]])

    if not whole and high <= 1:
        black, span = -0.5 / 255, 256 / 255  # so that 1 is 255, and values round to the nearest level
    else:
        black, span = 0.0, next((scale for scale in FULL_SCALES if high < scale), math.inf)
    if high > low and (low < 0 or (high - low) * 256 < FEWEST_LEVELS * span):
        black, span = low, max(high - low, 256 * whole)  # never more than one level for each count
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.subtract(values, black, dtype=np.result_type(values, np.float32)) * (256 / span)
    if not math.isnan(no_data):
        levels[values == no_data] = 0
    return np.fmin(np.fmax(levels, 0), 255).astype(np.uint8)  # unlike clip, these take NaN to 0
