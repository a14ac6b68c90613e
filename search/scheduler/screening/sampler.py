"""An Optuna sampler that proposes where the score model's upper confidence bound is highest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import Study
from optuna.trial import FrozenTrial

from search.scheduler.screening.score_model import ScoreModel

_RANDOM_FRACTION = (
    0.15  # of the proposals, so that a wrong model cannot exclude a region permanently
)
_CANDIDATE_COUNT = 100  # drawn near the best points, and as many again drawn uniformly
_BEST_POINT_COUNT = 3  # the number of best points
_STEP_SIZE = 0.15  # standard deviation of the Gaussian step from a best point


@dataclass(frozen=True, eq=False)
class AcquisitionInputs:
    """The inputs of the acquisition function for one proposal."""

    model: ScoreModel
    cost: float  # of the proposed configuration's first trial, in full trainings
    tried: np.ndarray  # the coordinates of all configurations so far
    pending: np.ndarray  # the coordinates of those that have no result yet


class UpperBoundSampler(BaseSampler):
    def __init__(
        self,
        acquisition_inputs: AcquisitionInputs,
        distributions: dict[str, BaseDistribution],
        seed: int,
    ) -> None:
        self._acquisition_inputs, self._distributions = acquisition_inputs, distributions
        self._rng, self._random = np.random.default_rng(seed), RandomSampler(seed)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Return the best candidate, or an empty dict to have Optuna sample at random."""
        inputs, model = self._acquisition_inputs, self._acquisition_inputs.model
        if not search_space or self._rng.random() < _RANDOM_FRACTION:
            return {}
        coordinates = self._draw_candidates()
        if not len(coordinates):
            return {}
        bounds = model.compute_upper_bound(coordinates, inputs.cost, inputs.pending)
        return model.cube.decode(coordinates[np.argmax(bounds)])

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def _draw_candidates(self) -> np.ndarray:
        """Return untried coordinates: the best points, some near them, and some uniform ones."""
        model, rng = self._acquisition_inputs.model, self._rng
        best_points, shape = (
            model.find_best_points(_BEST_POINT_COUNT),
            (_CANDIDATE_COUNT, len(model.cube)),
        )
        if not len(best_points):
            return best_points
        neighbours = (
            rng.choice(best_points, _CANDIDATE_COUNT)
            + _STEP_SIZE * rng.standard_normal(shape) * model.cube.ordered
        )
        # A Gaussian step cannot reach another choice or the next value of a short integer range,
        # so some coordinates are resampled uniformly.
        neighbours = np.where(rng.random(shape) < 0.5 / shape[1], rng.random(shape), neighbours)
        coordinates = model.cube.round_coordinates(
            np.concatenate([best_points, neighbours, rng.random(shape)])
        )
        tried = set(map(tuple, self._acquisition_inputs.tried.round(9).tolist()))
        return coordinates[[tuple(row) not in tried for row in coordinates.round(9).tolist()]]
