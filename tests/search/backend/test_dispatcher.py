import time

import pytest

from harness.scripted_sweeps import open_scheduler
from search.backend.dispatcher import Dispatcher
from search.backend.workload import StepResult
from search.errors import SweepError
from search.events import Notice, TrialStalled
from search.selection.retention import Retention
from search.sweep.directory import read_manifest
from search.sweep.storage import Storage
from search.sweep.study import read_trials

EPOCH = StepResult([{"val/score": 0.5}])


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def events():
    return []


@pytest.fixture
def dispatcher(tmp_path, events):
    scheduler = open_scheduler(tmp_path, "sampler=grid", "params.x=[1, 2, 3]")
    retention = Retention(Storage(str(tmp_path)), read_manifest(tmp_path), None)
    dispatcher = Dispatcher(scheduler, tmp_path, retention, events.append, trial_timeout=3600)
    dispatcher.slot_count = 2
    return dispatcher


def start_trial(dispatcher, assignment_id):
    assignment = dispatcher.assign_next_trial(assignment_id)
    dispatcher.on_worker_started(assignment_id)
    return assignment


def test_dispatcher_fills_slots_and_finishes_with_last_trial(dispatcher):
    assert (
        start_trial(dispatcher, "a")
        and start_trial(dispatcher, "b")
        and not start_trial(dispatcher, "c")
    )
    for assignment_id in "abc":
        assert not dispatcher.finished
        assert not dispatcher.record_result(assignment_id, StepResult(EPOCH.epochs, "complete"))
        start_trial(dispatcher, "c" if assignment_id == "a" else "d")
    assert dispatcher.finished


def test_details_and_output_are_saved(dispatcher, tmp_path):
    start_trial(dispatcher, "a")
    dispatcher.record_result("a", StepResult(EPOCH.epochs, output="one\n"))
    dispatcher.record_result(
        "a", StepResult(EPOCH.epochs, "complete", files={"t/a.csv": b"1"}, output="two")
    )
    assert (tmp_path / "trials/0/output.log").read_text() == "one\ntwo"
    assert (tmp_path / "trials/0/t/a.csv").read_bytes() == b"1"


def test_trial_fails_after_three_worker_deaths_without_progress(dispatcher, tmp_path):
    for completes_epoch in (False, False, True, False, False):
        assignment = start_trial(dispatcher, "a")
        assert assignment.spec.configuration.params["x"] == 1
        if completes_epoch:
            dispatcher.record_result("a", EPOCH)
        dispatcher.on_worker_died("a", "segfault")
    trial = read_trials(tmp_path)[0]
    assert (assignment.recorded_epochs, trial.state) == (1, "failed")
    assert trial.error == "segfault\nIts worker died 3 times in a row."


def test_out_of_memory_lowers_concurrency(dispatcher, events):
    start_trial(dispatcher, "a"), start_trial(dispatcher, "b")
    dispatcher.on_worker_died("b", "killed", out_of_memory=True)
    assert start_trial(dispatcher, "c") is None
    assert Notice("Memory ran out, so at most 1 trials now run at once.") in events


def test_storage_error_stops_sweep_and_fails_no_trial(dispatcher, tmp_path):
    start_trial(dispatcher, "a")
    with pytest.raises(SweepError, match="disk full"):
        dispatcher.record_result("a", StepResult(node_error="disk full"))
    assert read_trials(tmp_path)[0].state == "unfinished"


def test_trial_timeout_excludes_time_waiting_for_worker(dispatcher, clock, tmp_path):
    dispatcher.assign_next_trial("a")
    clock[0] += 9999
    assert dispatcher.waiting_for_workers
    dispatcher.on_worker_started("a")
    clock[0] += 3000
    assert dispatcher.record_result("a", EPOCH)
    dispatcher.on_worker_died("a", "its node left")
    assert start_trial(dispatcher, "b").remaining_seconds == 600
    clock[0] += 600
    dispatcher.on_worker_died("b", "the watchdog ended it")
    trial = read_trials(tmp_path)[0]
    assert (trial.state, trial.error) == (
        "failed",
        "It took longer than the 3600 s of --trial-timeout.",
    )


def test_stall_is_reported_each_time_its_duration_doubles(dispatcher, clock, events):
    start_trial(dispatcher, "a")
    clock[0] += 10
    dispatcher.record_result("a", EPOCH)
    for _ in range(250):
        clock[0] += 1
        dispatcher.report_stalls()
    stalls = [(e.trial.number, e.seconds) for e in events if isinstance(e, TrialStalled)]
    assert stalls == [(0, 50), (0, 100), (0, 200)]
