"""The error that is shown to an operator as one line, with no traceback."""


class StartupError(Exception):
    """Something that the operator can put right. The message names the cause and the remedy."""
