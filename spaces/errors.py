"""The exception for an invalid space."""


class SpaceError(ValueError):
    """An invalid space. The message names the file, key and remedy, and needs no traceback."""
