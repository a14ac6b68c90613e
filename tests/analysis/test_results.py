import math

import pytest

from harness.synthetic_results import make_patient_files, make_synthetic_results, make_trial_record

NAN = pytest.approx(math.nan, nan_ok=True)


def test_ranking_averages_configurations_with_enough_complete_seeds():
    results = make_synthetic_results(
        *(make_trial_record("base", score, seed) for seed, score in enumerate([1.0, 3.0])),
        *(
            make_trial_record("a", score, seed, params={"seed": 5})
            for seed, score in enumerate([4.0, 4.0, 1.0])
        ),
        make_trial_record("lucky", 9.0),
        make_trial_record("lucky", 9.0, 1, state="pruned"),
        seeds=[0, 1],
    )
    columns = ["label", "trial", "val/score", "baseline", "pareto", "params.seed"]
    assert results.ranking[columns].to_numpy().tolist() == [
        ["a", 2, 3.0, False, True, 5],
        ["base", 0, 2.0, True, False, NAN],
    ]
    assert results.ranked["trial"].tolist() == [0, 1, 2, 3, 4]
    assert results.means()["val/score ±"].tolist() == pytest.approx([4.3026527, 12.7062047])
    assert results.against_baseline()["gain"].tolist() == [2.0, 0.0]  # on the seeds in common


def test_names_that_differ_in_a_symbol_are_two_metrics():
    results = make_synthetic_results(
        make_trial_record("a", 0.0, metrics={"val/dice>5mm": 0.1, "val/dice<5mm": 0.9}),
        make_trial_record("b", 0.0, metrics={"val/dice>5mm": 0.8, "val/dice<5mm": 0.2}),
        objective={"val/dice>5mm": "max"},
    )
    assert results.ranking["label"].tolist() == ["b", "a"]
    assert results.means("val/dice<5mm")["val/dice<5mm"].tolist() == [0.2, 0.9]


def test_single_seed_without_rows_has_no_tie_or_interval():
    results = make_synthetic_results(
        make_trial_record("a", 0.001), make_trial_record("base", -882.0)
    )
    assert results.ties() == [True, False]
    gains = results.against_baseline()[["gain", "low", "high"]]
    assert gains.to_numpy().tolist() == [[882.001, NAN, NAN], [0.0, NAN, NAN]]
    assert results.means()["val/score ±"].tolist() == [NAN, NAN]


def test_ties_use_the_declared_pooling():
    trials = [
        make_trial_record("a", 0.6, files=make_patient_files(0.5, 0.6, 0.7, column="custom")),
        make_trial_record("close", 0.5, files=make_patient_files(0.7, 0.5, 0.3, column="custom")),
        make_trial_record("far", 0.2, files=make_patient_files(0.11, 0.2, 0.29, column="custom")),
    ]
    pooling = {"val/score": {"kind": "mean", "columns": ["custom"]}}
    assert make_synthetic_results(*trials, pooling=pooling).ties() == [True, True, False]
    assert make_synthetic_results(*trials).ties() == [True, False, False]


def test_trial_without_rows_has_gain_but_no_interval():
    results = make_synthetic_results(
        make_trial_record("a", 0.75, files=make_patient_files(0.5, 1.0)),
        make_trial_record("base", 0.5),
    )
    assert results.against_baseline().loc[0, ["gain", "low", "high"]].tolist() == [0.25, NAN, NAN]


def test_against_accepts_any_ranked_configuration():
    results = make_synthetic_results(
        make_trial_record("a", 4.0), make_trial_record("b", 3.0), make_trial_record("base", 1.0)
    )
    assert results.against("b")["gain"].tolist() == [1.0, 0.0, -2.0]
    with pytest.raises(LookupError, match=r"ranks no 'c'.*'a', 'b', 'base'"):
        results.against("c")


def test_against_baseline_requires_baseline():
    with pytest.raises(LookupError, match="no complete baseline"):
        make_synthetic_results(make_trial_record("a", 1.0)).against_baseline()


def test_mean_is_nan_if_any_seed_is_undefined():
    results = make_synthetic_results(
        make_trial_record("a", 1.0, 0, metrics={"val/d": 2.0, "val/e": math.inf}),
        make_trial_record("a", 1.0, 1, metrics={"val/e": -math.inf}),
    )
    assert results.means("val/d", "val/e").iloc[0, 2:].tolist() == [NAN] * 4


def test_layers_come_from_any_group_of_metrics():
    metrics = {"grad/layer_01_norm": 1.0, "grad/layer_10_norm": 2.0, "w/layer_01_abs_max": 3.0}
    layers = make_synthetic_results(make_trial_record("a", 0.0, metrics=metrics)).layers()
    assert layers[["trial", "group", "layer", "norm", "abs_max"]].to_numpy().tolist() == [
        [0, "grad", 1, 1.0, NAN],
        [0, "grad", 10, 2.0, NAN],
        [0, "w", 1, NAN, 3.0],
    ]


def test_curves_rows_and_tables_name_their_trial():
    files = make_patient_files(0.5) | {"tables/t.csv": b"label,n\nx,3\n"}
    results = make_synthetic_results(
        make_trial_record("a", 1.0),
        make_trial_record("b", 2.0, fold=1, curve=[math.inf, 2.0], files=files),
    )
    curves = results.curves()[["trial", "fold", "epoch", "val/score"]]
    assert curves.to_numpy().tolist() == [[0, 0, 1, 1], [1, 1, 1, math.inf], [1, 1, 2, 2]]
    assert results.patients()[["label", "patient", "score"]].to_numpy().tolist() == [
        ["b", "p0", 0.5]
    ]
    assert results.table("t")[["label", "label_row", "n"]].to_numpy().tolist() == [["b", "x", 3]]


@pytest.mark.parametrize(
    "trials",
    [[], [make_trial_record("a", 1.0, state="failed")], [make_trial_record("a", math.nan)]],
)
def test_frames_are_empty_without_complete_trials(trials):
    results = make_synthetic_results(*trials)
    frames = results.ranking, results.ranked, results.means(), results.layers(), results.patients()
    assert [len(frame) for frame in frames] == [0] * 5
    assert results.ties() == []
