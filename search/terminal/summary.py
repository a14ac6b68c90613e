"""Prints a sweep's ranking as a table, and its state in a few lines."""

import typing
from collections import Counter
from collections.abc import Sequence
from functools import partial

from rich.text import Text

from analysis.ranking import RankedConfiguration, is_settled
from search.selection.ranking import rank_trials
from search.sweep.cost import compute_spent_cost
from search.sweep.manifest import BEST_EPOCH_NOTE, SYNTHETIC_WARNING, Manifest
from search.sweep.trial import State, TrialSummary, format_value
from search.terminal.console import (
    create_table,
    format_count,
    print_line,
    print_paragraph,
    print_table,
)

_MAX_ROWS = 20


def print_summary(manifest: Manifest, trials: Sequence[TrialSummary]) -> None:
    """Print the ranking, the trial count of each state, the spent budget and the failures."""
    if ranking := rank_trials(manifest, trials):
        _print_ranking(manifest, ranking, trials)
        if manifest.folds > 1:
            print_line(_describe_folds(ranking, manifest.folds))
        if manifest.space.score == "best":
            print_line(f"{BEST_EPOCH_NOTE}.")
        if manifest.racing:
            _print_race_state(ranking)
        elif len(manifest.seeds) > 1:
            print_line(f"Means over {len(manifest.seeds)} seeds, ± half of their 95% interval.")
        if manifest.space.notes:
            print_paragraph(manifest.space.notes)
    states = Counter(trial.state for trial in trials)
    counts = ", ".join(f"{states[s]:,} {s}" for s in typing.get_args(State) if states[s])
    print_line(f"{format_count(len(trials), 'trial')}: {counts}." if trials else "0 trials.")
    if manifest.racing:
        spent = sum(map(partial(compute_spent_cost, manifest), trials))
        print_line(
            f"{round(spent, 2):,g} of the budget's {manifest.space.budget:,} trainings are spent."
        )
        if states["failed"]:
            print_line(
                "Part of the budget is reserved to rerun the failed trials with --retry-failed."
            )
    for trial in [trial for trial in trials if trial.state == "failed"][:5]:
        last_line = trial.error.rpartition("\n")[2]
        print_line(f"Trial {trial.number} failed: {last_line}", "red")
    if manifest.synthetic:
        print_line(SYNTHETIC_WARNING, "yellow")


def _describe_folds(ranking: Sequence[RankedConfiguration], fold_count: int) -> str:
    """Describe on how many of the sweep's `fold_count` folds the ranked configurations ran."""
    counts = [len({run.fold for run in entry.replicates}) for entry in ranking]
    if min(counts) == fold_count:
        return f"Each score pools the validation patients of all {fold_count} folds."
    return (
        "Each score pools the validation patients of the folds that it ran on: "
        f"{counts[0]} of {fold_count} for the best configuration."
    )


def _print_race_state(ranking: Sequence[RankedConfiguration]) -> None:
    print_line(
        "The ranking compares runs on the same folds and seeds, and gives less weight to a score "
        "from few runs, so its order can differ from that of the means."
    )
    if len(ranking) == 1:
        return
    print_line(
        "A sweep with a budget runs a race: extra runs for configurations that may still be best."
    )
    if is_settled(ranking):
        print_line(
            "The race is settled: on validation, no other configuration is likely to be better."
        )
    elif all(len(entry.replicates) == 1 for entry in ranking):
        print_line(
            "The race is not settled: no configuration has a second run that would show the noise."
        )
    else:
        chance = max(entry.chance_to_lead or 0 for entry in ranking)
        print_line(
            f"The race is not settled: the closest rival is better with a chance of {chance:.0%}."
        )


def _print_ranking(
    manifest: Manifest, ranking: Sequence[RankedConfiguration], trials: Sequence[TrialSummary]
) -> None:
    configurations = {trial.configuration.id: trial.configuration for trial in trials}
    has_variants = any(configurations[entry.id].variant for entry in ranking)
    replicates = [replicate for entry in ranking for replicate in entry.replicates]
    metrics = []
    for objective in manifest.objective:
        metrics.append(objective)
        reference = manifest.reporting.references.get(objective)
        if reference and all(reference in replicate.metrics for replicate in replicates):
            metrics.append(reference)
    names = manifest.space.label_parameters
    headers = ["rank", "trial", *(["variant"] if has_variants else []), *names, *metrics, ""]
    if manifest.racing:
        headers.insert(2, "runs")
    table = create_table(headers)
    for rank, entry in enumerate(ranking, start=1):
        if rank > _MAX_ROWS and not (entry.is_baseline or entry.on_front):
            continue
        configuration = configurations[entry.id]
        marks = {"Pareto": entry.on_front, "baseline": entry.is_baseline}
        cells = [
            str(rank),
            ",".join(str(replicate.trial) for replicate in entry.replicates[:5]),
            *([configuration.variant] if has_variants else []),
            *(format_value(configuration.params.get(name, "")) for name in names),
            *(_format_score(entry, metric) for metric in metrics),
            ", ".join(mark for mark, applies in marks.items() if applies),
        ]
        if manifest.racing:
            cells.insert(2, str(len(entry.replicates)))
        table.add_row(*map(Text, cells), style="bold" if rank == 1 else None)
    print_table(table)


def _format_score(entry: RankedConfiguration, metric: str) -> str:
    mean, half_width = entry.compute_mean(metric), entry.compute_half_width(metric)
    return f"{mean:#.4g}" if half_width is None else f"{mean:#.4g} ± {half_width:.2g}"
