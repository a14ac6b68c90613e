"""Compares a race with even allocation and WilcoxonPruner, on recorded scores of the alpha grid.

python -m benchmarks.simulations.recorded_race [REPLAYS]
python -m benchmarks.simulations.recorded_race --record SWEEP   (the grid on 4 folds and 2 seeds)

Each point has two runs on each fold. A replay gives a random one of them to every method, and holds
out the other. A point's true score is the mean of its four held-out runs, so no method is evaluated
on a run that it observed. A race that requests a second seed is charged, and gets the first again.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.simulations.racing import select_with_wilcoxon
from harness.simulations.racing import prepare_grid, run_selection
from search.sweep.study import read_trials

TABLE = Path(__file__).parents[1] / "curves" / "alpha_grid.csv"
ALPHAS, FOLDS, SEEDS = ["alpha0", "alpha1", "alpha2"], 4, 2


def record_table(directory):
    rows = [
        {name: trial.configuration.params[name] for name in ALPHAS}
        | {"fold": trial.spec.fold, "seed": trial.spec.seed, "auc": round(trial.last["val/auc"], 4)}
        for trial in read_trials(directory)
    ]
    pd.DataFrame(rows).to_csv(TABLE, index=False)


def read_table():
    """Return (points, folds, seeds), with the baseline first."""
    points = pd.read_csv(TABLE).groupby(ALPHAS, sort=False)
    scores = [rows.sort_values(["fold", "seed"])["auc"] for _, rows in points]
    return np.reshape(scores, (-1, FOLDS, SEEDS))


def replay_methods(table, sweeps, rng):
    """Return each method's regret and run count."""
    table = rng.permuted(table[:, rng.permutation(FOLDS)], axis=2)
    observed, truth = table[:, :, 0], table[:, :, 1].mean(axis=1)
    selections = {}
    for name, sweep in sweeps.items():
        trials, choice = run_selection(sweep, np.tile(observed, len(table)))
        selections[name] = choice, len(trials)
    for folds in (1, 2):
        selections[f"even, {folds} of the folds"] = (
            observed[:, :folds].mean(axis=1).argmax(),
            observed[:, :folds].size,
        )
    selections["WilcoxonPruner"] = select_with_wilcoxon(observed)
    return {
        name: (truth.max() - truth[choice], spent) for name, (choice, spent) in selections.items()
    }


def main(count):
    table, rng = read_table(), np.random.default_rng(0)
    sweeps = {"even": prepare_grid(folds=FOLDS), "race": prepare_grid("budget=36", folds=FOLDS)}
    replays = [replay_methods(table, sweeps, rng) for _ in range(count)]
    even = np.array([outcome["even"][0] for outcome in replays])
    print("| Method | Trainings | Regret, AUC | Less that of even (standard error) |")
    print("| --- " * 4 + "|")
    for name in replays[0]:
        regrets, spent = np.array([outcome[name] for outcome in replays]).T
        excess = f"{(regrets - even).mean():+.4f} ({(regrets - even).std() / count**0.5:.4f})"
        print(f"| {name} | {spent.mean():.0f} | {regrets.mean():.4f} | {excess} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--record"]:
        record_table(Path(sys.argv[2]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 500)
