"""Builds the screening policy and its sampler, which share one score model."""

import math

from search.scheduler.plan import Plan
from search.scheduler.racing import Race
from search.scheduler.samplers.optuna_sampler import MakeSampler
from search.scheduler.screening.policy import Screening
from search.scheduler.screening.sampler import UpperBoundSampler
from search.scheduler.screening.score_model import Observation, ScoreModel
from search.scheduler.screening.unit_cube import UnitCube
from search.sweep.manifest import WarmStartSweep


def make_screening(plan: Plan, race: Race) -> tuple[Screening, MakeSampler]:
    cube, warm_start = UnitCube(plan.search_space), race.manifest.earlier
    baseline = cube.encode(plan.baseline.params | plan.baseline.given) if plan.baseline else None
    prior_model = _fit_prior_model(cube, warm_start) if warm_start else None
    policy = Screening(race, ScoreModel(cube, baseline, prior_model))
    distributions = plan.search_space.distributions
    return policy, lambda seed: UpperBoundSampler(policy.acquisition_inputs, distributions, seed)


def _fit_prior_model(cube: UnitCube, warm_start: WarmStartSweep) -> ScoreModel:
    """Return a score model fitted to the results of the `warm_start` sweep."""
    model = ScoreModel(cube)
    observations = [
        Observation(
            cube.encode(result.params),
            result.cost,
            -math.inf if result.score is None else result.score,
        )
        for result in warm_start.results
    ]
    model.fit(observations)
    return model
