"""Prints the planned trials and the estimated cost of `--dry-run`."""

from rich.filesize import decimal as format_size

from search.events import CostEstimated, ScreeningPlan, TrialsPlanned
from search.selection.labels import describe_fidelity, format_trial_name
from search.sweep.cost import compute_cost
from search.sweep.manifest import Manifest
from search.terminal.console import format_count, format_duration, print_line

_MAX_LISTED_TRIALS = 50


def print_planned_trials(event: TrialsPlanned) -> None:
    """Print the trials that are known, those that will be added, and the totals."""
    manifest, space = event.manifest, event.manifest.space
    trials, remaining = event.trials, event.remaining
    print_line(f"Sweep directory: {event.directory}")
    for trial in trials[:_MAX_LISTED_TRIALS]:
        state = trial.state if trial.started else "new"
        print_line(f"  {state:10}  {format_trial_name(manifest, trial)}")
    if len(trials) > _MAX_LISTED_TRIALS:
        print_line(f"  and {len(trials) - _MAX_LISTED_TRIALS:,} more")
    if event.screening is None:
        if event.unproposed_count:
            print_line(f"  and points from {space.sampler} over {', '.join(space.searched)}")
        if space.budget:
            print_line(
                f"  and a race for the rest of {space.budget:,} trainings: extra runs for the "
                "configurations that may still be best, until one clearly is"
            )
    elif remaining.trials:
        _print_screening_plan(manifest, event.screening)
    trial_count = sum(trial.state != "unfinished" for trial in trials) + remaining.trials
    epochs = format_count(remaining.epochs, "epoch")
    print_line(f"{format_count(trial_count, 'trial')}, {remaining.trials:,} to run: {epochs}")


def print_cost_estimate(event: CostEstimated) -> None:
    """Print the estimated wall time and disk use of the remaining trials."""
    seconds = event.epoch_seconds
    epoch_time = format_duration(seconds) if seconds >= 10 else f"{seconds:.2g} s"
    print_line(
        f"Time: {format_duration(event.min_seconds)} to {format_duration(event.max_seconds)}, with "
        f"{event.concurrency} at once on {event.trial_resources} each. "
        f"An epoch of the first configuration trains in {epoch_time} on {event.device_name}."
    )
    if event.may_share_gpus:
        print_line(
            "That assumes one GPU per trial. A launch runs several on a GPU if its memory allows."
        )
    print_line(
        f"Disk: up to {format_size(event.disk_bytes)}, from {format_size(event.weights_bytes)} "
        f"for a trial's weights and {format_size(event.checkpoint_bytes)} a checkpoint."
    )
    if event.screening_bytes is not None:
        size = format_size(event.screening_bytes)
        print_line(f"If screening trials can be resumed, their checkpoints add {size}.")


def _print_screening_plan(manifest: Manifest, plan: ScreeningPlan) -> None:
    print_line(
        f"  and, within a budget of {format_count(manifest.space.budget or 0, 'full training')}:"
    )
    for index, (rung, count) in enumerate(plan.rungs):
        subject = f"the best {count:,}" if index else format_count(count, "new configuration")
        run_count = manifest.space.replicates if rung == plan.rungs[-1][0] else 1
        folds = f" on {manifest.folds} folds" if run_count > 1 and manifest.folds > 1 else ""
        cost = str(run_count) if run_count > 1 else f"{compute_cost(manifest, rung):.2g}"
        unit = "full training" if cost == "1" else "full trainings"
        print_line(
            f"    {subject}, for {describe_fidelity(manifest, rung)}{folds}: {cost} {unit} each"
        )
    runs = format_count(plan.replicate_count, "further run")
    print_line(f"    {runs} of the finalists, more if scores are noisy")
    if not plan.resumes_checkpoints and len(plan.rungs) > 1:
        print_line(
            "  If your model never reads context.epochs, promoted trials resume from their "
            "checkpoints, and the budget covers more configurations."
        )
