"""The tables of docs/findings.md, from a finished sweep on folds.

python -m benchmarks.findings.tables SWEEP_DIRECTORY [LABEL ...]

Gains are over the baseline, and then over each LABEL.
"""

import sys
from pathlib import Path

from scipy import stats

from search.outputs.frames import build_results
from search.sweep.directory import read_manifest
from search.sweep.study import read_trials

EXTRAS = "untrained|mask_error|bottleneck_(mean|std)|dice_(rv|myo|lv)|fgsm|pgd"


def compute_adversarial_gains(results):
    """Return each gain over the baseline, with half of its 95% interval over folds."""
    runs = results.ranked.set_index(["label", "fold"])
    attacked = runs.filter(regex="fgsm|pgd")
    gains = attacked - attacked[runs["baseline"]].droplevel("label")
    by_label, quantile = gains.groupby("label"), stats.t.ppf(0.975, results.about.folds - 1)
    return by_label.mean().join((quantile * by_label.sem()).add_suffix(" ±"))


def iter_tables(results, labels):
    yield results.ranking.set_index("label").filter(regex=f"^{results.metric}$|{EXTRAS}")
    for table in (results.against_baseline(), *map(results.against, labels), results.effects()):
        yield table.drop(columns="sweep")
    yield compute_adversarial_gains(results)
    yield results.curves().pivot_table(results.metric, "label", "epoch")


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    results = build_results(directory, read_manifest(directory), read_trials(directory))
    for table in iter_tables(results, sys.argv[2:]):
        if not table.empty:
            print(table.round(4).to_string(), end="\n\n")
