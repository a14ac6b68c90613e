"""The names of the columns in every table of trials. This module imports no pandas."""

IDS = ["sweep", "trial", "configuration", "label", "variant", "fold", "seed"]
COLUMNS = [*IDS, "state", "baseline", "epochs"]
RESERVED = frozenset([*COLUMNS, "pareto", "epoch"])


def get_param_column(name: str) -> str:
    """Return a parameter's column: its name, with `params.` in front if the name is reserved."""
    return f"params.{name}" if name in RESERVED else name
