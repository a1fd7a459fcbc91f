"""The simplest kernel, to learn whether Triton knows a GPU at all.

On one that it does not know, this fails with an exception from ptxas. A kernel that sums would make LLVM end the
process before that.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ciou_plugin.ops.backends.gpu.compiling import Address, launch


@triton.jit
def _probe(word: Address) -> None:
    tl.store(word, 1.0)


def probe(word: Tensor) -> None:
    launch(_probe, 1, word)
