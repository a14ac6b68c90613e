import pytest

from harness.scripted_sweeps import load_plan, prepare_toy_sweep
from search.driver.preparation import prepare_sweep
from search.events import Notice, ignore_event
from tests.support.commands import write_model

SMALL = "data.size=16", "params.width=2"


def compute_fingerprint(space, *sets):
    return prepare_sweep(load_plan(space, *SMALL, *sets), ignore_event).manifest.fingerprint


@pytest.mark.parametrize(
    ("override", "is_unchanged"),
    [
        ("seeds=3", True),
        ("trials=4", True),
        ("params.alpha0=[0.1, 1, 10]", True),
        ("params.tau=0.5", True),
        ("params.tau=0.2", False),
        ("params.tau=[0.2, 0.5]", False),
        ("epochs=7", False),
        ("data.percentile=99.5", True),
        ("data.percentile=99", False),
        ("pruner=median", False),
        ('objective={"val/mask_error"="min"}', False),
    ],
)
def test_fingerprint_changes_only_with_result_affecting_settings(override, is_unchanged):
    assert (
        compute_fingerprint("alpha_grid", override) == compute_fingerprint("alpha_grid")
    ) == is_unchanged


def test_changed_range_changes_fingerprint():
    assert (
        prepare_toy_sweep("params.x.high=2").manifest.fingerprint
        != prepare_toy_sweep().manifest.fingerprint
    )


def test_fingerprint_ignores_reader_name_but_not_results_version(monkeypatch):
    before, plan = compute_fingerprint("alpha_grid"), load_plan("alpha_grid")
    reader = type(plan.reader)
    names = reader.__name__, reader.__qualname__
    reader.__name__ = reader.__qualname__ = "Renamed"
    try:
        assert (
            repr(plan.reader).startswith("Renamed") and compute_fingerprint("alpha_grid") == before
        )
    finally:
        reader.__name__, reader.__qualname__ = names
    monkeypatch.setattr(plan.trainable, "results_version", 99)
    assert compute_fingerprint("alpha_grid") != before


def test_manifest_stores_every_default():
    manifest = prepare_sweep(load_plan("alpha_grid", *SMALL), ignore_event).manifest
    assert manifest.defaults["params.tau"] == manifest.identity["params.tau"] == 0.5
    assert (manifest.defaults["params.width"], manifest.identity["params.width"]) == (64, 2)
    assert manifest.space.data.model_extra["percentile"] == 99.5


def test_misspelt_hook_is_reported(tmp_path):
    events = []
    prepare_sweep(load_plan(write_model(tmp_path, "    def finsh(self, data): ...")), events.append)
    [notice] = events
    assert isinstance(notice, Notice) and "finsh" in notice.text and "finish?" in notice.text
