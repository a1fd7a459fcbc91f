"""From more than 8 bits a value to 8. One range of values serves a whole data set, so brightness keeps its meaning."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ciou_plugin.data.records import Image, PixelRange
from ciou_plugin.errors import UserError
from ciou_plugin.progress import note

USUAL_HIGHS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)  # cameras store 10, 12 or 14 bits in 16
FEWEST_LEVELS = 32
SAMPLE = 2**20


def extremes(values: np.ndarray, no_data: float = math.nan) -> PixelRange | None:
    """An image's least and greatest value, but for hot pixels: 0.01% at either end, or up to 16 in a small image."""
    step = math.isqrt(values.size // SAMPLE) + 1
    sample = values[::step, ::step].ravel()
    sample = sample[np.isfinite(sample) & (sample != no_data)]
    stray = max(len(sample) // 10_000, min(len(sample) // 2000, 16))
    if not len(sample):
        return None
    low, high = np.partition(sample, (stray, -1 - stray))[[stray, -1 - stray]]
    return float(low), float(high)


def find_range(each_image: Iterable[PixelRange | None]) -> PixelRange | None:
    """The smallest usual range that holds these extremes: 0 to 1, or 8, 10, 12, 14 or 16 bits.

    Values that fit none, or would keep few grey levels, as in thermal pictures, get a range of their own.
    """
    if not (ends := [end for pair in each_image for end in pair or ()]):
        return None
    low, high = min(ends), max(ends)
    whole = all(end.is_integer() for end in ends) and (low < 0 or high > 1)
    usual = next((each for each in USUAL_HIGHS if high <= each), math.inf)
    if low >= 0 and usual < math.inf and (high == low or (high - low) * 256 >= FEWEST_LEVELS * usual):
        return 0, usual
    return low, max(high, low + 255) if whole or high == low else high  # never more than one level for each count


def checked_range(given: Sequence[float] | None) -> PixelRange | None:
    if given is None:
        return None
    if len(given) != 2 or not -math.inf < given[0] < given[1] < math.inf:
        raise UserError(f"`pixel_range` is {given}: give the value for black and a greater one for white.")
    return float(given[0]), float(given[1])


def note_range(images: Sequence[Image], pixel_range: PixelRange | None = None) -> None:
    """Say how deep images are read. A model's `pixel_range` comes before their own."""
    ends = np.array([image.extremes for image in images if image.extremes])
    if len(ends):
        low, high = pixel_range or next(image.pixel_range for image in images if image.pixel_range)
        clipped = ((ends < low) | (ends > high)).any(axis=1).sum()
        beyond = f" Values beyond that are clipped, in {clipped:,} of them." if clipped else ""
        note(
            f"In the {len(ends):,} images of over 8 bits, {low:g} is black and {high:g} white (`pixel_range`).{beyond}"
        )


def to_8_bits(values: np.ndarray, pixel_range: PixelRange, no_data: float = math.nan) -> np.ndarray:
    """The range's ends become 0 and 255, and what lies beyond is clipped. NaN and `no_data` are black."""
    low, high = pixel_range
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.subtract(values, low, dtype=np.result_type(values, np.float32))
        # Counts fall into 256 equal bins, so that 12 bits are divided by 16. Other values go to the nearest level.
        levels = levels * (256 / (high - low + 1)) if high - low >= 255 else levels * (255 / (high - low)) + 0.5
    levels[values == no_data] = 0
    return np.fmin(np.fmax(levels, 0), 255).astype(np.uint8)  # unlike clip, these take NaN to 0
