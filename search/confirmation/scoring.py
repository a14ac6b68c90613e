"""Scores a trained model on the test patients, and checks that the score depends only on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from analysis.statistics import Scored, compute_jackknife
from search.driver.preparation import Sweep
from search.driver.trained_models import read_saved_model
from search.errors import SweepError, UsageError
from search.scheduler.plan import Plan
from search.sweep.manifest import Manifest
from search.sweep.storage import Storage
from search.sweep.trial import TrialSummary
from trainables.contract import Context, Data, Evaluation, Finishing, Trainable
from trainables.inference.prediction import Predictor, is_segmentation_model
from trainables.runtime.capabilities import get_capabilities, has_exact_resume
from trainables.runtime.device import get_score_tolerance
from trainables.runtime.resume_check import describe_score_change
from trainables.runtime.runner import create_model, reseed_generators
from trainables.runtime.scoring import evaluate_model

EVALUATE_HINT = "Make `evaluate` compute the objective only from its `data` argument."
_SCORE_TOLERANCE = 0.05  # another device or thread count may change a score by this fraction


@dataclass(frozen=True)
class Scorer:
    """Scores the reruns' saved weights. The methods that take a `device` run on workers."""

    sweep: Sweep
    storage: Storage
    final: bool = False  # whether the objective comes from `finish`

    def verify_weights(self, device: torch.device, trial: TrialSummary) -> bool:
        """Verify the weights of `trial` on the validation set, and return the value for `final`.

        Raise SweepError if they do not reproduce the validation score, or if the objective is read
        from the saved state.
        """
        if self._is_score_read_from_state(device, trial):
            raise SweepError(
                f"There is no verdict: {self.sweep.manifest.metric} depends on an earlier score "
                "stored in the model's state, such as a running maximum, and not only on the test "
                f"patients. {EVALUATE_HINT}"
            )
        change = self._describe_score_change(device, trial)
        final = bool(change) and isinstance(self.sweep.plan.trainable, Finishing)
        if final:
            change = replace(self, final=True)._describe_score_change(device, trial)
        if change and not has_exact_resume(self.sweep.plan.trainable):
            raise SweepError(
                "There is no verdict: the saved weights do not reproduce the validation score "
                f"({change}). state_dict must contain everything that `evaluate` uses."
            )
        return final

    def score_test_set(
        self, device: torch.device, trial: TrialSummary
    ) -> tuple[Scored, Evaluation]:
        """Return the test objective with its leave-one-patient-out values, and the evaluation."""
        dataset = self.sweep.dataset
        assert dataset and dataset.test
        model, seed = self.load_model(device, trial), trial.spec.seed
        return score_patients(self.sweep.manifest, model, dataset.test, seed, self.final)

    def is_segmentation_model(self, device: torch.device, trial: TrialSummary) -> bool:
        assert self.sweep.plan.reader
        return is_segmentation_model(
            self.sweep.plan.reader, self.load_predictor(trial, device).compute_logits, device
        )

    def load_predictor(self, trial: TrialSummary, device: torch.device) -> Predictor:
        return Predictor.from_models([self.load_model(device, trial)])

    def load_model(
        self,
        device: torch.device,
        trial: TrialSummary,
        transform_state: Callable[[Any], Any] = dict,
    ) -> Trainable:
        """Load the model of `trial`, after applying `transform_state` to its saved state."""
        assert self.sweep.dataset
        saved = read_saved_model(self.storage, self.sweep.plan, trial)
        train = self.sweep.dataset.folds[trial.spec.fold][0].make_private_view()
        return replace(saved, weights=transform_state(saved.weights)).load(train, device)

    def _describe_score_change(self, device: torch.device, trial: TrialSummary) -> str | None:
        """Describe how the recomputed validation score differs from the recorded one, or None."""
        dataset, model = self.sweep.dataset, self.load_model(device, trial)
        assert dataset

        def evaluate_validation_set(seed: int) -> dict[str, float]:
            return dict(
                evaluate_seeded(model, dataset.folds[trial.spec.fold][1], seed, self.final).metrics
            )

        return describe_score_change(
            evaluate_validation_set, trial.last, [self.sweep.manifest.metric], _SCORE_TOLERANCE
        )

    def _is_score_read_from_state(self, device: torch.device, trial: TrialSummary) -> bool:
        """Return whether the objective is read from a score stored in the model's state.

        The check replaces the validation score in the state with a sentinel value, and evaluates.
        """
        manifest, dataset = self.sweep.manifest, self.sweep.dataset
        assert dataset
        score = trial.last[manifest.metric]
        sentinel = score + manifest.sign * 1000 * (1 + abs(score))

        def inject_sentinel(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: inject_sentinel(part) for key, part in value.items()}
            if isinstance(value, list):
                return [inject_sentinel(part) for part in value]
            is_number = isinstance(value, float | np.floating) or (
                isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim == 0
            )
            if is_number and math.isclose(float(value), score, rel_tol=1e-6):
                return value * 0 + sentinel
            return value

        def score_sample(transform_state: Callable[[Any], Any]) -> float:
            evaluation = evaluate_seeded(
                self.load_model(device, trial, transform_state), dataset.sample()[1], 0
            )
            return evaluation.metrics.get(manifest.metric, score)

        probed_score = score_sample(inject_sentinel)
        follows_sentinel = abs(probed_score - score) > 10 * (1 + abs(score))
        return follows_sentinel and not math.isclose(probed_score, score_sample(dict), rel_tol=0.5)


def score_patients(
    manifest: Manifest, model: Trainable, data: Data, seed: int, final: bool = False
) -> tuple[Scored, Evaluation]:
    """Return the objective on `data` with its leave-one-patient-out values, and the evaluation."""
    metric, evaluation = manifest.metric, evaluate_seeded(model, data, seed, final)
    value = evaluation.metrics.get(metric, math.nan)
    pooling = manifest.reporting.pooling.get(metric)
    scored = compute_jackknife(value, metric, pd.DataFrame(list(evaluation.rows)), pooling)
    if scored.without:
        return scored, evaluation

    def score_without(patient: str) -> float:
        """Evaluate again without `patient`, for a trainable that reports no rows to pool."""
        rest = data.select([volume.patient != patient for volume in data.volumes])
        try:
            return evaluate_seeded(model, rest, seed, final).metrics.get(metric, math.nan)
        except ValueError:  # such as an AUC with a single class remaining
            return math.nan

    patients = sorted(set(data.patients.tolist()))
    if len(patients) == 1:
        return Scored(value, {patients[0]: math.nan}), evaluation
    return Scored(value, {patient: score_without(patient) for patient in patients}), evaluation


def require_evaluate_fn(plan: Plan) -> None:
    """Raise UsageError if the trainable is a function without an evaluation function."""
    capabilities = get_capabilities(plan.trainable)
    if not capabilities.can_score_other_data:
        raise UsageError(
            f"{plan.plugin.name} cannot be scored on other patients. {capabilities.scoring_hint}. "
            "Then pass --keep-results."
        )


def require_stateless_objective(sweep: Sweep, device: torch.device, _: None) -> None:
    """Raise UsageError if `evaluate` omits the objective, or if it depends on previous calls.

    A running maximum would report the best validation score as the test score. The check scores an
    untrained model on two samples in both orders, and reads no test patient.
    """
    plan, metric = sweep.plan, sweep.manifest.metric
    assert sweep.dataset
    samples = sweep.dataset.sample()

    def score_in_order(order: Sequence[Data]) -> list[float | None]:
        context = Context(samples[0].make_private_view(), device, plan.space.epochs, seed=0)
        model = create_model(
            plan.trainable, plan.build_config(plan.first_configuration.given), context
        )
        return [evaluate_seeded(model, data, 0).metrics.get(metric) for data in order]

    try:
        forwards, backwards = score_in_order(samples), score_in_order(samples[::-1])[::-1]
    except Exception:  # an untrained model cannot be scored; `is_validation_score` still applies
        return
    for forward_score, backward_score in zip(forwards, backwards, strict=True):
        if forward_score is None or backward_score is None:
            cause = "`evaluate` does not report it"
        elif not (
            math.isclose(forward_score, backward_score, rel_tol=get_score_tolerance(device) / 10)
            or math.isnan(forward_score - backward_score)
        ):
            cause = "it depends on earlier evaluations, as a running maximum or mean does"
        else:
            continue
        raise UsageError(
            f"There can be no verdict: {metric} cannot be scored on the test patients, because "
            f"{cause}. {EVALUATE_HINT}"
        )


def is_validation_score(scored: Scored, validation: float) -> bool:
    """Return whether `scored` and all its leave-one-patient-out values equal `validation`."""
    values = [scored.value, *(v for v in scored.without.values() if not math.isnan(v))]
    return all(math.isclose(value, validation, rel_tol=1e-6) for value in values)


def evaluate_seeded(model: Trainable, data: Data, seed: int, final: bool = False) -> Evaluation:
    reseed_generators(seed, 0)
    # Keys are "val/...", like the objective.
    return evaluate_model(model, data.make_private_view(), final)
