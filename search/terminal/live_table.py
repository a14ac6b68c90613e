"""The table that a terminal shows while trials run."""

from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from search.selection.labels import format_label, format_trial_name
from search.sweep.manifest import Manifest
from search.sweep.trial import Trial, format_value

Leader = tuple[float, Sequence[Trial]]  # a configuration's score, and its trials

_MAX_RUNNING_ROWS = 16


def build_live_table(
    manifest: Manifest, running: Sequence[Trial], leaders: Sequence[Leader]
) -> Table:
    """Return a row for each running trial, and then one for each leading configuration."""
    headers = "", "trial", "epoch", manifest.metric, "device"
    columns = [Column(Text(name), no_wrap=True) for name in headers]
    table = Table(*columns, Column("", no_wrap=True, ratio=1), box=None, expand=True)
    for trial in running[:_MAX_RUNNING_ROWS]:
        score = trial.last.get(manifest.metric)
        cells = (
            "running",
            str(trial.number),
            f"{trial.epochs}/{trial.spec.fidelity.epochs}",
            "" if score is None else format_value(score),
            trial.environments[-1].hardware if trial.environments else "",
            format_trial_name(manifest, trial),
        )
        table.add_row(*map(Text, cells))
    if len(running) > _MAX_RUNNING_ROWS:
        table.add_row("", f"{len(running) - _MAX_RUNNING_ROWS} more")
    for rank, (score, trials) in enumerate(leaders, start=1):
        numbers = ",".join(str(trial.number) for trial in trials[:3])
        cells = (
            f"leader {rank}",
            numbers,
            "",
            format_value(score),
            "",
            format_label(manifest, trials[0]),
        )
        table.add_row(*map(Text, cells), style="bold" if rank == 1 else None)
    return table
