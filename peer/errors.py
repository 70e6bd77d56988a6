"""The one error that users are meant to see."""


class BaygoError(Exception):
    """Bad input or surroundings. The message names the cause and is shown without a traceback."""


class Declined(BaygoError):
    """A site's refusal of a study. Others may be told it, so it holds no value of a row."""


class Terminated(SystemExit):
    """By SIGTERM. Unlike a `sys.exit` in the user's own code, it must end the program."""
