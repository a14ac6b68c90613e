"""The exceptions that end a command early."""


class UsageError(ValueError):
    """The user's input is invalid. Nothing was started, and the exit status is 2."""


class SweepError(Exception):
    """The sweep cannot continue, for a reason other than a failed trial. It can be resumed."""


class Interrupted(BaseException):
    """The user pressed Ctrl-C, or the process received SIGTERM or SIGHUP."""
