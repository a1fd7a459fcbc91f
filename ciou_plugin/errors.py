"""The error that the commands show as one sentence, with no traceback."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(ValueError):
    """Something that the user can put right. The message names the input, the cause and the fix."""


class Diverged(UserError):
    """A run whose loss, boxes or detections became NaN or infinite."""


@contextmanager
def as_user_error(subject: str, fix: str) -> Iterator[None]:
    """Around a host's code that runs on the user's input, and raises all sorts of errors where that is wrong.

    An error that arises in our own code is our fault, and keeps its traceback.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if origin.is_relative_to(Path(__file__).parent) and "configs" not in origin.parts[-3:]:
            raise
        cause = " ".join(str(error.args[0] if isinstance(error, KeyError) else error).split()).rstrip(".!")
        raise UserError(f"{subject} ({cause[:300] or type(error).__name__}): {fix}.") from error


def did_you_mean(word: str, choices: Iterable[str], otherwise: str = "", cutoff: float = 0.7) -> str:
    """The end of a message about a misspelt name. Letter case does not count."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, 1, cutoff)
    return f"did you mean {by_lower[close[0]]}?" if close else otherwise
