"""A radix sort. It is several times faster than a comparison sort, whose branches no processor can predict."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from ciou_plugin.ops.cpu.compiling import helper, index, inlined


@inlined
def bit_length(number: int) -> int:
    return 64 - np.int64(leading_zeros(np.uint64(number)))


@helper
def sort_by(keys: Any, items: Any, count: int) -> None:
    """Put the first `count` of both int64 arrays in order of rising key. Equal keys keep their order."""
    low, high = np.iinfo(np.int64).max, np.iinfo(np.int64).min
    for i in range(count):
        low, high = min(low, keys[i]), max(high, keys[i])
    if low >= high:
        return
    span = bit_length(high - low)  # read as unsigned, so an overflow does no harm
    passes = -(-span // min(max(bit_length(count) + 1, 4), 11))
    width = -(-span // passes)
    mask = (1 << width) - 1
    space = np.empty(2 * count + mask + 1, np.int64)
    spare_keys, spare_items, starts = space[:count], space[count : 2 * count], space[2 * count :]
    for shift in range(0, passes * width, width):
        for digit in range(mask + 1):
            starts[digit] = 0
        for i in range(count):
            starts[index((keys[i] - low) >> shift & mask)] += 1
        before = 0
        for digit in range(mask + 1):
            starts[digit], before = before, before + starts[digit]
        for i in range(count):
            key = keys[i]
            bucket = index((key - low) >> shift & mask)
            place = index(starts[bucket])
            starts[bucket] += 1
            spare_keys[place], spare_items[place] = key, items[i]
        keys, spare_keys, items, spare_items = spare_keys, keys, spare_items, items
    if passes % 2:
        for i in range(count):
            spare_keys[i], spare_items[i] = keys[i], items[i]


@helper
def sort_by_falling_score(scores: Any, items: Any, count: int, keys: Any) -> None:
    """Sort the first `count` of `items`, which index `scores`. `keys` is space to work in."""
    for i in range(count):
        score = scores[index(items[i])]
        # The bits of a positive float rise with it. Those of a float32 make a shorter key.
        if scores.itemsize == 4:
            magnitude = np.int64(np.float32(abs(score)).view(np.int32))
        else:
            magnitude = np.float64(abs(score)).view(np.int64)
        keys[i] = magnitude if score < 0 else -magnitude
    sort_by(keys, items, count)
