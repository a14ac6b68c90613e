import numpy as np

from harness.launching import TOY
from harness.scripted_sweeps import load_plan
from search.scheduler.screening.score_model import Observation, ScoreModel
from search.scheduler.screening.unit_cube import UnitCube

LINE = np.linspace(0, 1, 101)[:, None]


def fit_model(*peaks, count=20, guide=None):
    """Fit a model to `peaks`, each a trial cost and the coordinate of the best score at it."""
    model, points = (
        ScoreModel(UnitCube(load_plan(TOY).search_space), prior_model=guide),
        LINE[:: 100 // count],
    )
    model.fit([Observation(p, cost, -abs(p[0] - peak)) for cost, peak in peaks for p in points])
    return model


def find_best_coordinate(model):
    return LINE[model.predict_mean(LINE).argmax(), 0]


def test_screening_scores_count_until_full_scores_contradict_them():
    assert abs(find_best_coordinate(fit_model((1 / 9, 0.8))) - 0.8) < 0.1
    assert abs(find_best_coordinate(fit_model((1 / 9, 0.8), (1, 0.2))) - 0.2) < 0.1


def test_prior_dominates_until_results_contradict_it():
    guide = fit_model((1, 0.8))
    assert abs(find_best_coordinate(fit_model(guide=guide)) - 0.8) < 0.05
    assert abs(find_best_coordinate(fit_model((1, 0.2), count=10, guide=guide)) - 0.2) < 0.1


def test_running_trial_removes_uncertainty_at_its_coordinates():
    model, no_points = fit_model((1, 0.5), count=4), LINE[:0]
    ratios = model.predict_std(LINE, 1, LINE[10:11]) / model.predict_std(LINE, 1, no_points)
    assert ratios[10] == 0 and ratios[90] > 0.8


def test_score_offset_of_rung_does_not_favour_its_points():
    def compute_gap(score):
        """Return the predicted gap from worst to best point after a full trial at the worst."""
        model = ScoreModel(UnitCube(load_plan(TOY).search_space))
        screening = [Observation(point, 0.1, point[0]) for point in LINE[::25]]
        model.fit([*screening[:-1], Observation(LINE[0], 1.0, score)])
        return -np.diff(model.predict_mean(LINE[[0, -1]])).item()

    assert abs(compute_gap(score=5.0) - compute_gap(score=-5.0)) < 0.1
