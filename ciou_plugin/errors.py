"""The error that the commands show as one sentence, with no traceback."""


class UserError(ValueError):
    """Something that the user can put right. The message names the input, the cause and the fix."""
