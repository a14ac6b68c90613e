"""Range checks for the fields of a settings dataclass."""

from trainables.errors import SettingError


def require_minimum(settings: object, minimum: float, *names: str) -> None:
    """Raise SettingError unless each field in `names` is `minimum` or more."""
    for name in names:
        value = getattr(settings, name)
        if not value >= minimum:  # written so that NaN fails too
            raise SettingError(name, f"must be {minimum} or more, not {value}.")


def require_positive(settings: object, *names: str, maximum: float = float("inf")) -> None:
    """Raise SettingError unless each field in `names` is above 0 and at most `maximum`."""
    for name in names:
        value = getattr(settings, name)
        if not 0 < value <= maximum:
            limit = f" and at most {maximum}" if maximum < float("inf") else ""
            raise SettingError(name, f"must be above 0{limit}, not {value}.")
