"""Progress bars for scans and for trials. If the output is not a terminal, they print lines."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from search.events import RemainingWork, SweepOpened
from search.selection.labels import format_trial_name
from search.selection.ranking import rank_trials
from search.sweep.cost import compute_spent_cost
from search.sweep.trial import Configuration, Trial, format_value
from search.terminal.console import console, format_count, format_duration, print_line
from search.terminal.live_table import Leader, build_live_table

_LEADER_COUNT = 3
_LINE_INTERVAL_SECONDS = 30  # between two progress lines, if the output is not a terminal


class ScansBar:
    """A progress bar for a step other than training, such as reading scans or scoring models."""

    def __init__(self, title: str = "Reading scans") -> None:
        self.title, self._last_line_time = title, time.monotonic()
        columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=console, transient=True)
        self._task = self._bar.add_task("", total=None)
        if console.is_terminal:
            self._bar.start()
        else:
            print_line(title)

    def update(self, done: int, total: int | None) -> None:
        self._bar.update(self._task, completed=done, total=total)
        line_is_due = time.monotonic() - self._last_line_time > _LINE_INTERVAL_SECONDS
        if total and line_is_due and not console.is_terminal:
            self._last_line_time = time.monotonic()
            print_line(f"{self.title}: {done:,} of {total:,}")

    def close(self) -> None:
        if console.is_terminal:
            self._bar.stop()


class TrialsBar:
    """Prints each ended trial and the remaining time. On a terminal it adds the live table."""

    def __init__(self, opened: SweepOpened) -> None:
        self._manifest = opened.manifest
        self._ended_count = sum(trial.state != "unfinished" for trial in opened.trials)
        self._complete: dict[Configuration, list[Trial]] = defaultdict(list)
        self._leaders: list[Leader] = []
        self._update_leaders(opened.trials)
        self._running: dict[int, Trial] = {}
        self._cost_by_trial = {
            trial.number: compute_spent_cost(self._manifest, trial) for trial in opened.trials
        }
        self._shown_errors: set[str] = set()
        self._total_epochs = opened.remaining.epochs
        self._first_update: tuple[float, int] | None = None  # its time and remaining epochs
        self._last_line_time = time.monotonic()
        status = TextColumn("{task.description}", markup=False)
        self._bar = Progress("Trials", BarColumn(30), status, console=console)
        self._task = self._bar.add_task("starting workers", total=self._total_epochs)
        self._live = Live(console=console, transient=True, get_renderable=self._render_display)
        if console.is_terminal:
            self._live.start()

    def set_running(self, trials: Sequence[Trial]) -> None:
        self._running = {trial.number: trial for trial in trials}

    def update(self, trial: Trial, remaining: RemainingWork) -> None:
        now, has_ended = time.monotonic(), trial.state != "unfinished"
        self._cost_by_trial[trial.number], self._running[trial.number] = (
            compute_spent_cost(self._manifest, trial),
            trial,
        )
        if has_ended:
            del self._running[trial.number]
            self._ended_count += 1
            self._update_leaders([trial])
        status = self._format_status(remaining, now)
        self._total_epochs = total = max(self._total_epochs, remaining.epochs)
        done = total - remaining.epochs
        self._bar.update(self._task, completed=done, total=total, description=status)
        if console.is_terminal:
            if has_ended:
                print_line(self._format_trial_line(trial))
        elif has_ended or now - self._last_line_time > _LINE_INTERVAL_SECONDS:
            self._last_line_time = now
            print_line(f"{self._format_trial_line(trial)}  [{status}]")
        if trial.error and trial.error not in self._shown_errors:
            self._shown_errors.add(trial.error)
            print_line("\n".join(f"    {line}" for line in trial.error.splitlines()), "red")

    def print_stall(self, trial: Trial, seconds: float) -> None:
        text = (
            f"Trial {trial.number} has been in epoch {trial.epochs + 1} for "
            f"{format_duration(seconds)}"
        )
        print_line(f"{text}  {format_trial_name(self._manifest, trial)}".rstrip(), "yellow")

    def close(self) -> None:
        if console.is_terminal:
            self._live.stop()

    def _render_display(self) -> Group:
        """Render the live table and the bar. Rich calls this from its refresh thread."""
        table = build_live_table(self._manifest, list(self._running.values()), self._leaders)
        spent = f"{math.fsum(list(self._cost_by_trial.values())):,.1f}"
        budget = f" of {self._manifest.space.budget:,}" if self._manifest.racing else ""
        return Group(table, Text(f"Spent: {spent}{budget} full trainings"), self._bar)

    def _format_status(self, remaining: RemainingWork, now: float) -> str:
        """Return the trial counts, the estimated remaining time and the best score."""
        parts = [f"{self._ended_count}/{self._ended_count + remaining.trials}"]
        # The rate is measured from the first result, to exclude the start-up of the workers.
        if self._first_update is None:
            self._first_update = now, remaining.epochs
        start, initial_epochs = self._first_update
        completed_epochs = initial_epochs - remaining.epochs
        if remaining.epochs and completed_epochs > 2:
            parts.append(
                f"about {format_duration((now - start) * remaining.epochs / completed_epochs)} left"
            )
        if self._leaders:
            best, trials = self._leaders[0]
            score, numbers = format_value(best), sorted(trial.number for trial in trials)
            if len(numbers) == 1:
                parts.append(f"best {score} (trial {numbers[0]})")
            else:
                suffix = ", ..." if len(numbers) > 5 else ""
                parts.append(
                    f"best mean {score} (trials {', '.join(map(str, numbers[:5]))}{suffix})"
                )
        return ", ".join(parts)

    def _format_trial_line(self, trial: Trial) -> str:
        heading = f"Trial {trial.number} {trial.state}"
        if trial.state not in ("complete", "screened"):
            state = "running" if trial.state == "unfinished" else trial.state
            heading = f"Trial {trial.number} {state} after {format_count(trial.epochs, 'epoch')}"
        objectives = [metric for metric in self._manifest.objective if metric in trial.last]
        scores = [f"{metric} {format_value(trial.last[metric])}" for metric in objectives]
        return "  ".join(filter(None, [heading, *scores, format_trial_name(self._manifest, trial)]))

    def _update_leaders(self, ended_trials: Sequence[Trial]) -> None:
        """Update the leaders with `ended_trials`.

        For speed, only their configurations and the current leaders are ranked, except in a race.
        """
        complete = [trial for trial in ended_trials if trial.state == "complete"]
        for trial in complete:
            self._complete[trial.configuration].append(trial)
        changed = {trial.configuration for trial in complete}
        changed |= {trials[0].configuration for _, trials in self._leaders}
        if self._manifest.racing:  # any result can change the estimates of all
            changed = set(self._complete)
        candidates = {
            trial.number: trial
            for configuration in changed
            for trial in self._complete[configuration]
        }
        self._leaders = [
            (
                entry.compute_mean(self._manifest.metric),
                [candidates[run.trial] for run in entry.replicates],
            )
            for entry in rank_trials(self._manifest, candidates.values())[:_LEADER_COUNT]
        ]
