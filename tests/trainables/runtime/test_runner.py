import math
import time

import pytest
import torch

from harness.toy import Toy
from trainables.contract import Context
from trainables.errors import InputError
from trainables.runtime import checkpoints
from trainables.runtime.checkpoints import Checkpoints
from trainables.runtime.runner import Runner

CPU = torch.device("cpu")


class Store(dict):
    read, write = dict.get, dict.__setitem__


def make_runner(cls=Toy, store=None, epochs=3, objective="val/score"):
    saver = None if store is None else Checkpoints(store, "key")
    return Runner(cls, Toy.Config(), Context(None, CPU, epochs, 0), [objective], saver)


def run_to_end(runner):
    while not (runner.is_complete or runner.divergence):
        runner.run_epoch()
    return runner


def test_complete_unreported_trial_is_not_retrained():
    first = make_runner(store=(store := Store()))
    while not first.is_complete:
        first.run_epoch()
    reopened = make_runner(store=store)
    assert reopened.is_complete
    assert reopened.curve == first.curve
    assert checkpoints.deserialize_state(store["key.weights.pt"]) == {"total": first.model.total}


def test_checkpoints_cost_under_five_percent(monkeypatch):
    clock = {"training": 0.0, "saving": 0.0}
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock.values()))

    class SlowStore(Store):
        def write(self, name, content):
            clock["saving"] += 0.5

    class Timed(Toy):
        def train_epoch(self, epoch):
            clock["training"] += 1
            return super().train_epoch(epoch)

    runner = make_runner(Timed, SlowStore(), epochs=1000)
    for _ in range(200):
        runner.run_epoch()
    assert 0.03 < clock["saving"] / clock["training"] < 0.05


@pytest.mark.parametrize("name", ["key.checkpoint.pt", "key.weights.pt"])
def test_damaged_file_restarts_trial_with_same_score(name):
    store = Store()
    first = run_to_end(make_runner(store=store))
    store[name] = store[name][:-100]
    reopened = make_runner(store=store)
    assert reopened.resume_error.startswith(f"{name} is damaged")
    assert reopened.curve == []
    assert run_to_end(reopened).curve[-1]["val/score"] == first.curve[-1]["val/score"]


def test_restarted_trial_gets_unedited_data(hearts):
    class Doubling(Toy):
        def __init__(self, config, context):
            self.labels = context.train.tensor("labels", CPU).mul_(2)

    saver = Checkpoints(Store({"key.checkpoint.pt": b"torn"}), "key")
    context = Context(hearts.train.make_private_view(), CPU, 1, 0)
    assert Runner(Doubling, Toy.Config(), context, [], saver).model.labels.max() == 2


@pytest.mark.parametrize(
    ("scores", "epochs", "divergence"),
    [
        ([{"score": math.inf}, {"score": math.nan}, {"score": 2}], 3, None),
        ([{"score": 1}, {"score": 1}, {"score": math.inf}], 3, "val/score is inf"),
        ([{"score": 1, "loss": math.nan}], 1, "val/loss is nan"),
        ([{"score": 1}, {"DiceLoss": math.inf}], 2, "val/DiceLoss is inf"),
        ([{"score": 1, "hd95": math.nan}] * 3, 3, None),
    ],
)
def test_only_losses_and_the_final_objective_must_be_finite(scores, epochs, divergence):
    remaining = iter(scores)
    runner = run_to_end(
        make_runner(type("Odd", (Toy,), {"evaluate": lambda self, data: next(remaining)}))
    )
    assert (len(runner.curve), runner.divergence) == (epochs, divergence)
    assert runner.is_complete == (divergence is None)


@pytest.mark.parametrize(
    ("train_metrics", "message"),
    [
        ({"val/score": 7}, "train_epoch and evaluate both returned val/score, as 7.0 and 0.5"),
    ],
)
def test_conflicting_metric_values_are_rejected(train_metrics, message):
    methods = {"train_epoch": lambda *_: train_metrics, "evaluate": lambda *_: {"score": 0.5}}
    with pytest.raises(InputError, match=message):
        make_runner(type("Clashing", (Toy,), methods)).run_epoch()
