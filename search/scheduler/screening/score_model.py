"""A Gaussian process that predicts a configuration's full score from trials of any fidelity.

Its inputs are the unit-cube coordinates and the log cost of a trial, so it learns how well
screening scores predict full ones. Its targets are the normal scores of the ranks, which are robust
to outliers and divergence.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sklearn
from scipy import optimize, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel, Matern, WhiteKernel
from threadpoolctl import ThreadpoolController

from search.scheduler.screening.unit_cube import UnitCube

# Quadratic penalties of the prior mean, in normal scores at a mean squared distance of 1.
_CENTRE_PENALTY, _BASELINE_PENALTY = 4.8, 1.8
_PENALTY_HALF_LIFE = (
    8  # results per parameter that halve the penalties, so that a range bound can win
)
_PRIOR_MODEL_WEIGHT = 0.8
_UPPER_BOUND_WIDTH = 2.0  # standard deviations above the mean
_PRIOR_WIDTH = 0.8  # standard deviation of the logarithm of each variance and length scale
_REFIT_GROWTH = 1.4  # the kernel is refitted whenever the result count has grown by this factor
_FIT_STEPS = 8
_RUNG_OFFSET_VARIANCE = (
    100.0  # in normal scores; large enough to leave a rung's offset unconstrained
)
# Maximum result counts for fitting the kernel and for predicting. The cost is cubic in them.
_MAX_FIT_COUNT, _MAX_OBSERVATION_COUNT = 150, 400
_EXACT_SCALE, _IGNORED_SCALE = (
    1e-6,
    1e6,
)  # length scales that require an equal input, and that ignore the input


@dataclass(frozen=True, eq=False)
class Observation:
    coordinates: np.ndarray
    cost: float  # of the trial, in full trainings
    score: float  # higher is better; -inf if the trial diverged or failed


class ScoreModel:
    """A surrogate model of the score over `cube`.

    The prior mean favours the cube's centre and the coordinates `baseline`. For a warm start it
    comes from `prior_model`, the model of a previous sweep, and the results correct it.
    """

    def __init__(
        self,
        cube: UnitCube,
        baseline: np.ndarray | None = None,
        prior_model: "ScoreModel | None" = None,
    ) -> None:
        self.cube, self.prior_model, self._baseline = cube, prior_model, baseline
        self.coordinates = np.empty((0, len(cube)))  # of the results in use
        self._threads = ThreadpoolController()
        self._prior_kernel = _build_kernel(cube.feature_count, len(cube), bool(prior_model))
        self._process = GaussianProcessRegressor(
            self._prior_kernel, optimizer=None, copy_X_train=False
        )
        self._kernel_fit_count = 0  # the number of results that the kernel was fitted on
        self._costs_and_scores: list[tuple[float, float]] = []

    @property
    def noise_fraction(self) -> float:
        """The fraction of the scores' variance that the parameters do not explain."""
        surface, noise = self._get_kernel_terms()
        return float(noise / (noise + surface.k1.constant_value))

    def fit(self, observations: Sequence[Observation]) -> None:
        """Fit the model. Pass `observations` in time order, so that a resume gives the same fit."""
        costs_and_scores = [(observation.cost, observation.score) for observation in observations]
        if costs_and_scores == self._costs_and_scores:
            return
        self._costs_and_scores, refit_count = (
            costs_and_scores,
            _find_last_refit(len(costs_and_scores)),
        )
        with self._disable_overhead():
            if refit_count != self._kernel_fit_count:
                self._kernel_fit_count = refit_count
                _, inputs, targets = self._build_training_data(
                    observations[:refit_count], _MAX_FIT_COUNT
                )
                fitter = GaussianProcessRegressor(
                    self._prior_kernel, optimizer=_fit_hyperparameters
                )
                self._process.kernel = fitter.fit(inputs, targets).kernel_
            self.coordinates, inputs, targets = self._build_training_data(
                observations, _MAX_OBSERVATION_COUNT
            )
            self._process.fit(inputs, targets)

    def predict_mean(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the expected normal score of a full training at `coordinates`, plus a constant."""
        inputs = self._build_inputs(coordinates, np.ones(len(coordinates)))
        with self._disable_overhead():
            return self._compute_prior_mean(
                coordinates, inputs, len(self._costs_and_scores)
            ) + self._process.predict(inputs)

    def predict_std(self, coordinates: np.ndarray, cost: float, pending: np.ndarray) -> np.ndarray:
        """Return the standard deviation of the noise-free score at `coordinates` and `cost`.

        It is reduced near `pending`, the coordinates of unfinished trials.
        """
        inputs = self._build_inputs(coordinates, np.full(len(coordinates), cost))
        with self._disable_overhead():
            _, deviations = self._process.predict(inputs, return_std=True)
        surface, noise = self._get_kernel_terms()
        deviations = np.sqrt(np.maximum(deviations**2 - noise, 1e-12))
        if len(pending):
            correlations = surface.k2(
                inputs, self._build_inputs(pending, np.full(len(pending), cost))
            )
            deviations *= np.sqrt(np.maximum(1 - correlations**2, 0)).prod(axis=1)
        return deviations

    def compute_upper_bound(
        self, coordinates: np.ndarray, cost: float, pending: np.ndarray
    ) -> np.ndarray:
        """Return the upper confidence bound at `coordinates`, for a trial of `cost`."""
        return self.predict_mean(coordinates) + _UPPER_BOUND_WIDTH * self.predict_std(
            coordinates, cost, pending
        )

    def find_best_points(self, count: int) -> np.ndarray:
        """Return the coordinates of the `count` observed points with the best expected scores."""
        known = (
            [self.coordinates, self.prior_model.coordinates]
            if self.prior_model
            else [self.coordinates]
        )
        coordinates = np.unique(self.cube.round_coordinates(np.concatenate(known)), axis=0)
        return (
            coordinates[np.argsort(-self.predict_mean(coordinates))[:count]]
            if len(coordinates)
            else coordinates
        )

    def _get_kernel_terms(self) -> tuple[Any, float]:
        """Return the fitted kernel's smooth term, and the noise variance of a trial around it."""
        fitted = self._process.kernel.k1  # the nesting is that of `_build_kernel`
        surface, seed_noise, white = fitted.k1.k1, fitted.k1.k2, fitted.k2
        return surface, seed_noise.k1.constant_value + white.noise_level

    def _build_training_data(
        self, observations: Sequence[Observation], max_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the coordinates, the inputs of `_build_inputs`, and the targets of `observations`.

        A target is a centred, rank-normalized score minus the prior mean. Above `max_count`
        observations, the best `max_count // 2` are used, with evenly spaced ranks of the rest.
        """
        ranks = _rank_scores(observations)
        scores = special.ndtri((ranks - 0.5) / len(ranks))
        indices = np.argsort(-ranks, kind="stable")
        if len(indices) > max_count:
            best_count = max_count // 2
            indices = indices[
                np.r_[
                    :best_count,
                    np.linspace(best_count, len(indices) - 1, max_count - best_count, dtype=int),
                ]
            ]
        coordinates = np.array([observations[index].coordinates for index in indices])
        inputs = self._build_inputs(
            coordinates, np.array([observations[index].cost for index in indices])
        )
        targets = scores[indices] - self._compute_prior_mean(coordinates, inputs, len(observations))
        return coordinates, inputs, targets - targets.mean()

    def _build_inputs(self, coordinates: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return the columns: features, base-3 logarithm of the cost, and prior model's score."""
        prior_scores = (
            self.prior_model.predict_mean(coordinates)
            if self.prior_model
            else np.zeros(len(coordinates))
        )
        return np.column_stack(
            [self.cube.compute_features(coordinates), np.log(costs) / math.log(3), prior_scores]
        )

    def _compute_prior_mean(
        self, coordinates: np.ndarray, inputs: np.ndarray, result_count: int
    ) -> np.ndarray:
        if self.prior_model:  # its predictions already include the quadratic penalty
            return _PRIOR_MODEL_WEIGHT * inputs[:, -1]
        clipped, weights = np.clip(coordinates, 0, 1), self.cube.ordered / len(self.cube)
        mean = -_CENTRE_PENALTY * (clipped - 0.5) ** 2 @ weights
        if self._baseline is not None:
            mean -= _BASELINE_PENALTY * (clipped - np.clip(self._baseline, 0, 1)) ** 2 @ weights
        return mean / (1 + result_count / (_PENALTY_HALF_LIFE * len(self.cube)))

    @contextlib.contextmanager
    def _disable_overhead(self) -> Iterator[None]:
        """Disable threads and scikit-learn's checks, whose overhead dominates on small matrices."""
        checks = sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
        with checks, self._threads.limit(limits=1):
            yield


def _rank_scores(observations: Sequence[Observation]) -> np.ndarray:
    """Return the rank of each score among those of all rungs, from 1 for the lowest.

    A configuration that is last on each of its rungs ranks directly below the second-last there, or
    above all scores if it is alone on the rung. The size of its deficit thus changes no rank.
    """
    scores = np.array([observation.score for observation in observations])
    configurations = [observation.coordinates.tobytes() for observation in observations]
    rungs = defaultdict(list)
    for index in np.argsort(scores, kind="stable"):
        if math.isfinite(scores[index]):
            rungs[observations[index].cost].append(index)
    not_last = {configurations[index] for indices in rungs.values() for index in indices[1:]}
    ranks = stats.rankdata(scores)
    for cost, (lowest, *others) in rungs.items():
        is_tied = bool(others) and scores[lowest] == scores[others[0]]
        if configurations[lowest] not in not_last and not is_tied:
            ranks[lowest] = ranks[others[0]] - 0.25 if others else len(ranks) + cost
    return stats.rankdata(ranks)


def _build_kernel(feature_count: int, parameter_count: int, has_prior_model: bool) -> Kernel:
    """Return the kernel, with each variance and length scale at its prior mode."""

    def make_fixed_rbf(feature_scale: float, rung_scale: float, prior_scale: float) -> Kernel:
        return RBF([*[feature_scale] * feature_count, rung_scale, prior_scale], "fixed")

    scales = [*[0.35 * math.sqrt(parameter_count)] * feature_count, 2.0, _IGNORED_SCALE]
    smooth = ConstantKernel(0.5 if has_prior_model else 1.0) * Matern(scales, (1e-3, 1e9), nu=2.5)
    # The noise of a configuration's seed is correlated across rungs.
    seed_noise = ConstantKernel(0.2) * make_fixed_rbf(_EXACT_SCALE, 1.5, _IGNORED_SCALE)
    # Screening scores may be far below all full scores, so each rung has a separate offset.
    rung_offset = ConstantKernel(_RUNG_OFFSET_VARIANCE, "fixed") * make_fixed_rbf(
        _IGNORED_SCALE, _EXACT_SCALE, _IGNORED_SCALE
    )
    # A trend in the prior model's score, which can cancel that score's part of the prior mean.
    slope = ConstantKernel(2.0, "fixed") * make_fixed_rbf(_IGNORED_SCALE, _IGNORED_SCALE, 3.0)
    return (smooth + seed_noise + WhiteKernel(0.06)) + (rung_offset + slope)


def _fit_hyperparameters(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], prior: np.ndarray, bounds: Any
) -> tuple[np.ndarray, float]:
    """Return the MAP kernel hyperparameters under log-normal priors, and their loss.

    This is an `optimizer` for scikit-learn. Maximum likelihood overfits when results are few.
    """

    def compute_loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(theta)
        distance = (theta - prior) / _PRIOR_WIDTH
        return value + distance @ distance / 2, gradient + distance / _PRIOR_WIDTH

    search_bounds = optimize.Bounds(prior - 4, prior + 4)
    solution = optimize.minimize(
        compute_loss, prior, jac=True, bounds=search_bounds, options={"maxfun": _FIT_STEPS}
    )
    return solution.x, solution.fun


def _find_last_refit(count: int) -> int:
    """Return the result count, up to `count`, at which a kernel refit was last due, or 0."""
    last, next_count = 0, 6
    while next_count <= count:
        last, next_count = next_count, math.ceil(next_count * _REFIT_GROWTH)
    return last
