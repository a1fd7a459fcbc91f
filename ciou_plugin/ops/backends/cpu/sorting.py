"""A radix sort. It is several times faster than a comparison sort, whose branches no processor can predict."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from ciou_plugin.ops.backends.cpu.compiling import helper, index, inlined

# What moves is one word for each key: its position in the low bits, and as much of the key as fits above.
POSITION_BITS, KEY_BITS, DIGIT_BITS = 24, 39, 11
FEW = 48  # keys, for which counting the smaller ones is faster


@inlined
def sorting_space(count: int) -> int:
    return 2 * count + min(1 << DIGIT_BITS, 2 * count)


@inlined
def position_in(word: int) -> int:
    return word & (1 << POSITION_BITS) - 1


@inlined
def score_key(scores: Any, row: int) -> Any:
    """Falls as the score rises. The bits of a positive float rise with it."""
    score = scores[row]
    if scores.itemsize == 4:
        magnitude = np.int64(np.float32(abs(score)).view(np.int32))
    else:
        magnitude = np.float64(abs(score)).view(np.int64)
    return magnitude if score < 0 else -magnitude


@inlined
def bit_length(number: int) -> Any:
    return 64 - np.int64(leading_zeros(np.uint64(number)))


@inlined
def _pass(words: Any, spare: Any, starts: Any, shift: int, width: int) -> None:
    mask = (1 << width) - 1
    for digit in range(mask + 1):
        starts[digit] = 0
    for i in range(len(words)):
        starts[index(words[i] >> shift & mask)] += 1
    before = 0
    for digit in range(mask + 1):
        starts[digit], before = before, before + starts[digit]
    for i in range(len(words)):
        bucket = index(words[i] >> shift & mask)
        place = index(starts[bucket])
        starts[bucket] = place + 1
        spare[place] = words[i]


@helper
def sort(keys: Any, count: int, space: Any) -> int:
    """Order the first `count` int64 keys, equal ones by position. Return where in `space` their words start."""
    low, high = np.iinfo(np.int64).max, np.iinfo(np.int64).min
    for i in range(count):
        low, high, space[i] = min(low, keys[i]), max(high, keys[i]), i
    span = bit_length(high - low) if count else 0  # read as unsigned, so an overflow does no harm
    here = 0
    if count <= FEW and span <= KEY_BITS:
        for i in range(count):
            space[count + i] = keys[i] - low << POSITION_BITS | i
        for i in range(count):
            smaller = 0
            for j in range(count):
                smaller += space[count + j] < space[count + i]
            space[index(smaller)] = i
        return here
    for done in range(0, span, KEY_BITS):
        bits = min(span - done, KEY_BITS)
        for i in range(here, here + count):
            position = position_in(space[index(i)])
            space[index(i)] = (keys[position] - low >> done & (1 << bits) - 1) << POSITION_BITS | position
        passes = -(-bits // min(bit_length(count), DIGIT_BITS))
        width = -(-bits // passes)
        for shift in range(POSITION_BITS, POSITION_BITS + bits, width):
            there = count - here
            _pass(space[here : here + count], space[there : there + count], space[2 * count :], shift, width)
            here = there
    return here
