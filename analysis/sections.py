"""The parts of a report below its ranking. A method adds its own by supplying a list of these."""

from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Section:
    """A heading and a caption around one figure, table or image.

    The report omits a section that has none of the three, so the result of a figure function can be
    passed directly, even when it is None.
    """

    title: str
    caption: str = ""
    figure: Figure | None = None
    table: pd.DataFrame | None = None  # a column `NAME ±` is shown inside the column `NAME`
    picture: str | None = None  # a key of `Evaluation.pictures` in the best trial's last evaluation
    replaces: str | None = None  # the title of a general section that this figure would repeat

    def __post_init__(self) -> None:
        contents = [part for part in (self.figure, self.table, self.picture) if part is not None]
        if len(contents) > 1:
            raise ValueError(
                f"The section {self.title!r} sets more than one of figure, table and picture. "
                "Use a separate Section for each."
            )
