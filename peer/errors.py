"""The one error that users are meant to see."""


class BaygoError(Exception):
    """Bad input or surroundings. The message names the cause and is shown without a traceback."""
