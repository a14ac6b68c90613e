"""Tables of the bundled methods, from the runs that `benchmarks.simulations.recording` recorded.

A search tries more configurations than were recorded, so a Gaussian process is fitted to each
rung's scores. A table holds its mean at random configurations, and its residual as the noise.
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from benchmarks.searching.tables import CURVES, Screening, Table
from spaces.loader import load_space

SETTINGS = 512


def load_bundled_tables():
    return [load_bundled_table(path) for path in sorted(CURVES.glob("*_search.csv"))]


def load_bundled_table(path):
    space, recorded = load_space(path.stem, quick=True).space, pd.read_csv(path)
    recorded_coordinates = np.column_stack(
        [
            recorded[name].clip(span.low, span.high).map(span.place)  # a baseline may lie outside
            for name, span in space.searched.items()
        ]
    )
    coordinates = np.random.default_rng(0).random((SETTINGS, recorded_coordinates.shape[1]))
    screen, middle = space.active_screen, round(space.epochs / 3)
    # Each rung has a separate learning-rate schedule, so only a trial's last epoch is read.
    rungs = ["middle"] * middle + ["final"] * (space.epochs - middle)
    smoothed = {
        rung: smooth_scores(recorded_coordinates, recorded[rung], coordinates)
        for rung in {"screening", *rungs}
    }
    curves, noise = zip(*(smoothed[rung] for rung in rungs), strict=True)
    pixels = (screen.data.size / space.data.model_extra["size"]) ** 2
    screening = Screening(screen.epochs, pixels, *smoothed["screening"])
    return Table(path.stem, coordinates, np.column_stack(curves), np.array(noise), screening)


def smooth_scores(recorded_coordinates, scores, coordinates):
    """Return the expected score at each of `coordinates`, and the standard deviation of a run."""
    surface = ConstantKernel() * Matern([0.5] * recorded_coordinates.shape[1], (0.2, 10), nu=2.5)
    process = GaussianProcessRegressor(surface + WhiteKernel(0.1, (0.01, 1)), normalize_y=True)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        process.fit(recorded_coordinates, scores)
    return process.predict(coordinates), np.sqrt(process.kernel_.k2.noise_level) * np.std(scores)
