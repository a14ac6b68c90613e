import math
import shutil

import numpy as np
import pytest

from analysis.mlflow_store.location import make_sqlite_uri
from analysis.tracked import load


def test_load_preserves_names_types_and_infinities(store):
    long_name = "val/" + "x" * 300
    sweep = store.add_sweep(
        "s", objective={"val/dice>5mm": "max", long_name: "min"}, searched=["k@"]
    )
    curves = {
        "val/dice>5mm": [math.inf, math.nan, 0.9],
        "val/dice<5mm": [0.2, -math.inf],
        long_name: [1.0],
        long_name + "y": [2.0],
    }
    params = {"k@": "1", "n": 1, "text": "None", "none": None}
    store.add_trial(sweep, 0, curves, params, fold="2")
    [results] = load(tracking_uri=store.uri)
    [row] = results.trials.to_dict("records")
    assert {name: row[name] for name in params} == params
    assert (row["val/dice>5mm"], row["val/dice<5mm"], row[long_name]) == (0.9, -math.inf, 1.0)
    assert (row["fold"], results.searched) == (2, ["k@"])
    np.testing.assert_equal(results.curves()["val/dice>5mm"].tolist(), [math.inf, math.nan, 0.9])
    [truncated_name] = [name for name in row if ":cut-" in name]
    assert results.curves(truncated_name)[truncated_name].tolist() == [2.0]


def test_load_keeps_metric_names_of_release_0_2_0(store):
    sweep = store.add_sweep("s", objective={"val/dice_5mm": "max"})
    store.add_trial(sweep, 0, {"val/dice_5mm": [0.5]})
    [results] = load(tracking_uri=store.uri)
    assert results.means()["val/dice_5mm"].tolist() == [0.5]
    assert results.trials["fold"].tolist() == [0]
    assert (results.about.pooling, results.about.references) == ({}, {})


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_load_reads_artifacts_beside_moved_or_copied_database(store, tmp_path, monkeypatch, move):
    sweep = store.add_sweep("s")
    files = {"patients.csv": "patient\nNA\n", "tables/t.csv": "n\n1\n"}
    store.add_trial(sweep, 0, {"val/score": [0.5]}, files=files)
    store.add_trial(sweep, 1, {"val/score": [0.5]})
    new_directory = tmp_path / "new"
    move(store.database.parent, new_directory)
    next(new_directory.rglob("t.csv")).write_text("n\n2\n")
    before = {file: file.read_bytes() for file in new_directory.rglob("*") if file.is_file()}
    monkeypatch.chdir(new_directory)
    [results] = load()
    assert results.patients()["patient"].tolist() == ["NA"]
    assert results.table("t")["n"].tolist() == [2]
    assert results.table("other").empty
    assert {
        file: file.read_bytes() for file in new_directory.rglob("*") if file.is_file()
    } == before
    assert store.database.parent.exists() == (move is shutil.copytree)


def test_load_falls_back_to_recorded_artifact_location(store, tmp_path):
    store.add_trial(store.add_sweep("s"), 0, {}, files={"patients.csv": "patient\n007\n"})
    [results] = load(tracking_uri=make_sqlite_uri(shutil.copy(store.database, tmp_path)))
    assert results.patients()["patient"].tolist() == ["007"]


def test_load_rejects_only_sweep_with_duplicate_trial(store):
    duplicated_sweep = store.add_sweep("twice")
    store.add_trial(duplicated_sweep, 3, {"val/score": [0.1]})
    store.add_trial(duplicated_sweep, 3, {"val/score": [0.2]})
    store.add_sweep("other (synthetic)", space="grid")
    with pytest.raises(ValueError, match="twice has two runs of trial 3"):
        load(tracking_uri=store.uri)
    for name in ("other", "grid"):
        assert [results.name for results in load(name, tracking_uri=store.uri)] == [
            "other (synthetic)"
        ]


def test_load_error_names_missing_sweep_or_store(store, tmp_path):
    with pytest.raises(LookupError, match="no sweep of other"):
        load("other", tracking_uri=store.uri)
    with pytest.raises(LookupError, match=r"no MLflow store at .*typo\.db"):
        load(tracking_uri=make_sqlite_uri(tmp_path / "typo.db"))
    assert not (tmp_path / "typo.db").exists()
