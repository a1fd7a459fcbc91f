"""Compiling with Numba, with a cache on disk that can cost time but never the result. Imports no torch."""

from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache


def cached_njit(function: Any, **options: Any) -> Any:
    """`numba.njit(cache=True, nogil=True)`, but a cache that is damaged is replaced, and one with no room is skipped.

    The cache lies beside the source or, where that is read-only, in the user's cache folder.
    """
    compiled = numba.njit(function, nogil=True, **options)
    with suppress(RuntimeError, OSError):  # no folder is writable
        compiled._cache = _ForgivingCache(function)  # Numba has no public way to handle its cache's errors
    return compiled


class _ForgivingCache(FunctionCache):
    """Numba's cache of one function, where every failure is a miss."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # unpickling a damaged file raises almost anything
            with suppress(OSError):
                self.flush()  # writes an empty index
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(Exception):  # it reads the index too, which stays damaged if it could not be replaced
            super().save_overload(*arguments)
