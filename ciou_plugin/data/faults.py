"""What is wrong with a file, gathered so that one reading can list all of it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ciou_plugin.errors import UserError
from ciou_plugin.progress import note

EXAMPLES = 10


class Fault(msgspec.Struct):
    """One fault in one file, however often it occurs. A fatal one stops a command; the others are fixed, and said."""

    file: Path
    fatal: bool
    count: int
    examples: list[str]  # each names a record and what is wrong with it
    remedy: str  # what the user should do, or what was done

    def __str__(self) -> str:
        more = f" (and {self.count - 1:,} more like it)" if self.count > 1 else ""
        return f"In {self.file}, {self.examples[0]}{more}: {self.remedy}."


class Faults(msgspec.Struct):
    file: Path
    found: list[Fault] = []

    def add(self, example: str, remedy: str, *, fatal: bool = True) -> None:
        """Record one case. Those that have the same remedy are one fault."""
        for fault in self.found:
            if fault.remedy == remedy:
                fault.count += 1
                fault.examples = [*fault.examples, example][:EXAMPLES]
                return
        self.add_each([example], str, remedy, fatal=fatal)

    def add_each(
        self, cases: Sequence[Any] | np.ndarray, describe: Callable[[Any], str], remedy: str, *, fatal: bool = True
    ) -> None:
        """Record one fault for all of `cases`, if there are any. Only the first few are put into words.

        An array of booleans stands for the positions at which it is true.
        """
        cases = np.flatnonzero(cases) if isinstance(cases, np.ndarray) and cases.dtype == bool else cases
        if len(cases):
            self.found.append(Fault(self.file, fatal, len(cases), list(map(describe, cases[:EXAMPLES])), remedy))

    @property
    def fatal(self) -> bool:
        return any(fault.fatal for fault in self.found)

    def report(self) -> None:
        """Raise the first fatal fault, or else tell the user what was fixed."""
        for fault in self.found:
            if fault.fatal:
                raise UserError(str(fault))
        for fault in self.found:
            note(str(fault))
