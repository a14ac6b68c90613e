"""Compares a race's selection with an even allocation of runs and with Optuna's WilcoxonPruner.

python -m benchmarks.simulations.racing [SIMULATIONS [WORKERS]]

Each simulation has 18 configurations with normal true scores, one of which is the baseline. Regret
is the best true score minus the selected one, in standard deviations of the true scores.
"""

import sys
import warnings

import numpy as np
import optuna

from harness.simulations.racing import (
    CONFIGURATIONS,
    prepare_grid,
    run_selection,
    sample_scores,
    select_with_even_allocation,
)

BUDGET, EVEN = 54, 135
NOISES = 0.5, 1.0, 2.0  # standard deviations of one run
WILCOXON_RUNS = 6  # the maximum per configuration


def select_with_wilcoxon(scores):
    """Run the configurations in order. Return the selected index and the run count."""
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.WilcoxonPruner())
    run_count = 0
    for run_scores in scores:
        trial = study.ask()
        for run in range(min(WILCOXON_RUNS, len(run_scores))):
            trial.report(run_scores[run], run)
            run_count += 1
            if trial.should_prune():
                break
        study.tell(trial, run_scores[: run + 1].mean())  # as its documentation advises
    return study.best_trial.number, run_count


def find_matching_even_budget(simulations, regret):
    """Return the number of runs that an even allocation needs to reach `regret`."""
    budgets = range(CONFIGURATIONS, 30 * CONFIGURATIONS, CONFIGURATIONS)
    regrets = [
        np.mean([t.max() - t[select_with_even_allocation(s, n)] for t, s in simulations])
        for n in budgets
    ]
    return np.interp(-regret, -np.minimum.accumulate(regrets), budgets)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, workers = [*map(int, sys.argv[1:]), *(300, 1)[len(sys.argv) - 1 :]]
    sweep = prepare_grid(f"budget={BUDGET}")
    print(
        f"| Noise | Race of {BUDGET} | Even {BUDGET} | Even {EVEN} | Even that matches | Wilcoxon |"
    )
    print("| --- " * 6 + "|")
    for noise in NOISES:
        simulations = [sample_scores(seed, noise) for seed in range(count)]
        raced = [t.max() - t[run_selection(sweep, s, workers)[1]] for t, s in simulations]
        even = [
            np.mean([t.max() - t[select_with_even_allocation(s, n)] for t, s in simulations])
            for n in (BUDGET, EVEN)
        ]
        pruned = [(t, *select_with_wilcoxon(s)) for t, s in simulations]
        wilcoxon = np.mean(
            [(t.max() - t[choice], run_count) for t, choice, run_count in pruned], axis=0
        )
        matching = find_matching_even_budget(simulations, np.mean(raced))
        cells = [
            f"{np.mean(raced):.3f} (standard error {np.std(raced) / count**0.5:.3f})",
            *(f"{regret:.3f}" for regret in even),
            f"{matching:.0f}, or {matching / BUDGET:.1f}x",
            f"{wilcoxon[0]:.3f} with {wilcoxon[1]:.0f}",
        ]
        print(f"| {noise} | {' | '.join(cells)} |", flush=True)
