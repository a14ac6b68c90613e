"""Tables of recorded curves, and the tasks made from them. This module needs only numpy."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CURVES = Path(__file__).parents[1] / "curves"
EPOCHS = 27  # longer public curves are subsampled to this many epochs
# The range of the baseline's quantile among a table's configurations.
BASELINES = {"good": (0.90, 0.98), "mediocre": (0.5, 0.7), "bad": (0.10, 0.25)}


@dataclass(frozen=True, eq=False)
class Screening:
    """A method's `[screen]`."""

    epochs: int
    pixel_fraction: float  # relative to a full-size image
    scores: np.ndarray  # (settings,)
    noise: float


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    coordinates: np.ndarray  # (settings, parameters), from 0 to 1
    curves: np.ndarray  # (settings, epochs); higher is better
    noise: np.ndarray  # (epochs,): the standard deviation between seeds
    screening: Screening | None = None  # only for annealed schedules, which promotions restart

    @property
    def epochs(self):
        return self.curves.shape[1]

    def compute_regret(self, row):
        """Return 0 for the table's best setting, and 1 for its median one."""
        final = self.curves[:, -1]
        return (final.max() - final[row]) / (final.max() - np.median(final))


def load_public_tables(noise):
    """`noise` is in units of regret, or of an early epoch's own spread where that is larger."""
    tables = []
    for path in sorted((CURVES / "public").glob("*.npz")):
        stored = np.load(path)
        steps = stored["score"].shape[1]
        epoch_indices = np.round(np.arange(1, EPOCHS + 1) * steps / EPOCHS).astype(int) - 1
        curves = stored["score"][:, epoch_indices].astype(float)
        spread = curves.max(axis=0) - np.median(curves, axis=0)
        deviations = noise * np.maximum(spread, spread[-1])
        tables.append(Table(path.stem, stored["unit"].astype(float), curves, deviations))
    return tables


class Task:
    """The state of one search on `table`. Searches with the same arguments get the same noise."""

    def __init__(self, table, baseline, seed):
        self.table, self.seed = table, seed
        self._key = [zlib.crc32(f"{table.name} {baseline}".encode()), seed]
        self.rng = np.random.default_rng(self._key)
        worst_first = np.argsort(table.curves[:, -1])
        self.baseline = int(
            worst_first[int(len(worst_first) * self.rng.uniform(*BASELINES[baseline]))]
        )
        self.untried = np.arange(len(worst_first)) != self.baseline

    def select_nearest_row(self, point):
        """Mark the untried row nearest to `point` as tried, and return its index.

        The caller gives that row's actual coordinates to the search.
        """
        distances = ((self.table.coordinates - point) ** 2).sum(axis=1)
        row = int(np.argmin(np.where(self.untried, distances, np.inf)))
        self.untried[row] = False
        return row

    def sample_curve(self, row, seed=0):
        """Return the score after each epoch of one run of `row`."""
        table = self.table
        noise = np.random.default_rng([*self._key, row, seed]).standard_normal(table.epochs)
        autocorrelation = np.exp(-2 / table.epochs)  # the noise is an AR(1) process over the epochs
        for epoch in range(1, table.epochs):
            noise[epoch] = (
                autocorrelation * noise[epoch - 1] + np.sqrt(1 - autocorrelation**2) * noise[epoch]
            )
        return table.curves[row] + table.noise * noise

    def sample_screening_score(self, row):
        noise = np.random.default_rng([*self._key, row, 0, 1]).standard_normal()
        return self.table.screening.scores[row] + self.table.screening.noise * noise
