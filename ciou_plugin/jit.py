"""Compiling with Numba, with a cache on disk that can cost time but never the result. Imports no torch."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numba


def cached_njit(function: Any, **options: Any) -> Any:
    """`numba.njit(cache=True, nogil=True)`, but a cache that is damaged is replaced, and one with no room is skipped.

    The cache lies beside the source or, where that is read-only, in the user's cache folder.
    """
    compiled = numba.njit(function, nogil=True, **options)
    # RuntimeError and OSError: no folder is writable. AttributeError: NUMBA_DISABLE_JIT is set, or Numba has changed.
    with suppress(RuntimeError, OSError, AttributeError):
        compiled.enable_caching()
        compiled._cache = _Forgiving(compiled._cache)  # Numba has no public way to handle its cache's errors
    return compiled


class _Forgiving:
    """Numba's cache of one function, where every failure is a miss."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return self._cache.load_overload(*arguments)
        except Exception:  # unpickling a damaged file raises almost anything
            with suppress(OSError):
                self._cache.flush()  # writes an empty index
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(Exception):  # it reads the index too, which stays damaged if it could not be replaced
            self._cache.save_overload(*arguments)
