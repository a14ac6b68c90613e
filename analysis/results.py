"""One sweep as tidy DataFrames. Each has a `sweep` column, so `pandas.concat` joins sweeps."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import pandas as pd

from analysis.columns import COLUMNS, IDS, get_param_column
from analysis.csv_rows import read_rows
from analysis.effects import build_effects_table
from analysis.racing.outliers import remove_outliers
from analysis.ranking import (
    RankedConfiguration,
    Replicate,
    collect_scores,
    count_required_replicates,
    is_settled,
    rank_configurations,
    select_eligible_replicates,
)
from analysis.statistics import Difference, Scored, compute_jackknife
from analysis.statistics.folds import Run, compare_on_folds, pool_runs
from analysis.statistics.noise import Noise, add_noise_interval, estimate_replicate_noise

BEST_EPOCH = "train/best_epoch"  # a metric of each trial that is scored at its best epoch

_MAX_PAIRS_FOR_POOLED_NOISE = (
    2  # in a race, a comparison on at most this many pairs uses the sweep's pooled noise
)
_LAYER_METRIC = re.compile(r"(?P<group>.+)/layer_(?P<layer>\d+)_(?P<statistic>.+)")


@dataclass(frozen=True)
class About:
    """The metadata of a sweep that `Results` needs in addition to its trials."""

    space: str
    objective: dict[str, str]  # "max" or "min" for each metric, the main one first
    searched: list[str]
    seeds: list[int]
    synthetic: bool
    notes: str
    # A store written by release 0.2.0 has none of these.
    pooling: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `compute_jackknife`
    references: dict[str, str] = field(default_factory=dict)  # an objective's reference metric
    folds: int = 1  # that a configuration's score pools
    budget: int | None = None  # in trainings, if the sweep is a race
    sampler: str | None = None
    ranges: list[str] = field(default_factory=list)  # the searched parameters that are ranges
    quick: bool = False  # whether the space's [quick] table was applied


@dataclass(frozen=True)
class Results:
    """A sweep's trials, and the DataFrames that are derived from them."""

    name: str
    about: About
    trials: pd.DataFrame  # COLUMNS, each parameter, and each metric of the scored epoch
    read_curve: Callable[[int, str], Mapping[int, float]]  # a trial's metric, by epoch
    read_file: Callable[[int, str], bytes | None]  # a trial's file by relative path, if it exists
    pooled: Mapping[int, Mapping[str, float]] = field(default_factory=dict)  # see `Replicate`

    @property
    def metric(self) -> str:
        """The name of the main objective."""
        return next(iter(self.about.objective))

    @property
    def sign(self) -> int:
        """1 if a higher main objective is better, and -1 if a lower one is."""
        return 1 if self.about.objective[self.metric] == "max" else -1

    @property
    def searched(self) -> list[str]:
        """The columns of the searched parameters."""
        return [name for name in map(get_param_column, self.about.searched) if name in self.trials]

    @cached_property
    def ranked(self) -> pd.DataFrame:
        """The rows of `trials` that the ranking is computed from."""
        numbers = [replicate.trial for entry in self._entries for replicate in entry.replicates]
        return self.trials[self.trials["trial"].isin(numbers)]

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """A row for each ranked configuration, best first: its first trial and its mean metrics."""
        entries = self._entries
        first_trials = [entry.replicates[0].trial for entry in entries]
        first = self.trials.set_index("trial", drop=False).loc[first_trials]
        described = first.drop(columns=[*self._metrics, "fold", "seed", "state"])
        means = pd.DataFrame(
            {name: [entry.compute_mean(name) for entry in entries] for name in self._metrics},
            dtype=float,
        )
        if len(self.about.objective) > 1:
            pareto = [entry.on_front for entry in entries]
        else:
            pareto = [
                entry.compute_mean(self.metric) == entries[0].compute_mean(self.metric)
                for entry in entries
            ]
        parts = [described.reset_index(drop=True), means, pd.Series(pareto, None, bool, "pareto")]
        return pd.concat(parts, axis="columns")

    def has_ranking_values(self, *columns: str) -> bool:
        """Return whether each of `columns` is in `ranking` and has at least one non-null value."""
        return all(name in self.ranking and self.ranking[name].notna().any() for name in columns)

    def means(self, *metrics: str) -> pd.DataFrame:
        """Return each configuration's means, best first. The default is the main objective.

        The column `METRIC ±` is half of the mean's 95% interval over seeds, or NaN for one seed.
        """
        table = self.ranking[["sweep", "label"]].copy()
        for metric in metrics or [self.metric]:
            means = [entry.compute_mean(metric) for entry in self._entries]
            half_widths = [entry.compute_half_width(metric) for entry in self._entries]
            table[metric] = pd.Series(means, dtype=float)
            table[f"{metric} ±"] = pd.Series(half_widths, dtype=float)
        return table

    @property
    def is_settled(self) -> bool | None:
        """Whether a race has a clear winner. None if there is no race."""
        racing = self.about.budget is not None and len(self._entries) > 1
        return is_settled(self._entries) if racing else None

    def gaps(self, top: int = 30) -> list[Difference]:
        """Return each of the `top` configurations' paired difference from the best, on validation.

        The intervals have a Bonferroni correction for selecting the best of all configurations.
        """
        candidate_count = max(1, len(self._entries) - 1)
        return [self._compare(e, self._entries[0], candidate_count) for e in self._entries[:top]]

    def ties(self, top: int = 30) -> list[bool]:
        """Return whether each of the `top` configurations is tied with the best on validation.

        A configuration is tied if the interval of its gap to the best reaches 0. Where there is
        no interval, there is no tie.
        """
        gaps = enumerate(self.gaps(top))
        return [index == 0 or (gap.high is not None and gap.high >= 0) for index, gap in gaps]

    def against_baseline(self, top: int | None = None) -> pd.DataFrame:
        """Return each configuration's paired gain on validation, with its 95% interval.

        The intervals do not allow for choosing among the configurations, so the best gain is
        optimistic. `low` and `high` are NaN where there is no interval, as for the baseline itself.
        """
        baseline = next((entry for entry in self._entries if entry.is_baseline), None)
        if baseline is None:
            raise LookupError(
                f"{self.name} has no complete baseline to compare with. "
                "Add a [baseline] table to the space, and let its trials finish."
            )
        return self._compute_gains(baseline, top)

    def against(self, label: str) -> pd.DataFrame:
        """Return the same as `against_baseline`, for the configuration with this label."""
        labels = self.ranking["label"].tolist()
        if label not in labels:
            raise LookupError(f"{self.name} ranks no {label!r}. Its labels are {labels}.")
        return self._compute_gains(self._entries[labels.index(label)])

    def effects(self) -> pd.DataFrame:
        """Return a row for each level of each searched parameter, pooled over the others.

        `gain` is the level's difference from the level `against`, and positive is better. `low` and
        `high` are its 95% interval, or NaN if there are too few runs to estimate the noise.
        """
        return self._effects.copy()

    def noise(self) -> float | None:
        """Return the standard deviation between replicates, or None if there are too few."""
        return self._noise.deviation if self._noise else None

    def curves(self, *metrics: str, trials: pd.DataFrame | None = None) -> pd.DataFrame:
        """Return a row for each trial and epoch, with the metrics or else the objectives."""
        trials = self.trials if trials is None else trials
        columns = {
            metric: {
                (trial, epoch): value
                for trial in trials["trial"]
                for epoch, value in self.read_curve(trial, metric).items()
            }
            for metric in metrics or self.about.objective
        }
        if not any(columns.values()):
            return pd.DataFrame(columns=[*IDS, "epoch", *columns])
        values = pd.DataFrame(columns).sort_index().rename_axis(["trial", "epoch"])
        return trials[IDS].merge(values.reset_index(), on="trial")

    def layers(self) -> pd.DataFrame:
        """Return a row for each trial, group and layer, from the scored epoch (last or best).

        A metric named `GROUP/layer_NN_STATISTIC` goes into the column `STATISTIC`.
        """
        matches = [match for match in map(_LAYER_METRIC.fullmatch, self._metrics) if match]
        if not matches:
            return pd.DataFrame(columns=[*IDS, "group", "layer"])
        wide = self.trials.set_index(IDS)[[match.string for match in matches]]
        wide.columns = pd.MultiIndex.from_tuples(
            [(match["group"], int(match["layer"]), match["statistic"]) for match in matches],
            names=["group", "layer", None],
        )
        return wide.stack(["group", "layer"]).dropna(how="all").reset_index()

    def patients(self) -> pd.DataFrame:
        """Return the per-patient rows of each trial's last evaluation."""
        return self._concatenate_csv_files("patients.csv", self.trials)

    def table(self, name: str, trials: pd.DataFrame | None = None) -> pd.DataFrame:
        """Return the rows of the table that each trial's last evaluation has under this name."""
        return self._concatenate_csv_files(
            f"tables/{name}.csv", self.trials if trials is None else trials
        )

    @cached_property
    def _metrics(self) -> list[str]:
        return [name for name in self.trials.select_dtypes("number") if "/" in name]

    @cached_property
    def _entries(self) -> list[RankedConfiguration]:
        # A run in MLflow may lack an objective, and NaN cannot be ordered.
        objectives = self.trials.reindex(columns=list(self.about.objective))
        is_unscored = objectives.isna().any(axis="columns") & (self.trials["state"] == "complete")
        rows = self.trials[~is_unscored].to_dict("records")
        replicates = select_eligible_replicates(
            [(row["state"], self._make_replicate(row)) for row in rows]
        )
        if not replicates:
            return []
        baseline_ids = {row["configuration"] for row in rows if row["baseline"]}
        baseline = next(
            (r.configuration for r in replicates if r.configuration in baseline_ids), None
        )
        about, racing = self.about, self.about.budget is not None
        required = count_required_replicates(len(about.seeds), about.folds, racing)
        return rank_configurations(
            replicates, about.objective, baseline, required, about.folds, racing
        )

    def _make_replicate(self, row: Mapping[str, Any]) -> Replicate:
        return Replicate(
            row["trial"],
            row["configuration"],
            row["fold"],
            row["seed"],
            {name: row[name] for name in self._metrics},
            self.pooled.get(row["trial"], {}),
        )

    def _compute_gains(
        self, reference: RankedConfiguration, top: int | None = None
    ) -> pd.DataFrame:
        gains = [self._compare(entry, reference) for entry in self._entries[:top]]
        table = pd.DataFrame(gains).astype({"low": float, "high": float})
        return self.ranking[["sweep", "label"]][:top].join(table.rename(columns={"mean": "gain"}))

    def _concatenate_csv_files(self, path: str, trials: pd.DataFrame) -> pd.DataFrame:
        """Concatenate the CSV file `path` of each of `trials`, prefixing each row with the IDS."""
        files = {trial: read_rows(self.read_file(trial, path)) for trial in trials["trial"]}
        parts = [rows.assign(trial=trial) for trial, rows in files.items() if len(rows)]
        if not parts:
            return trials[IDS].head(0)
        return trials[IDS].merge(pd.concat(parts), on="trial", suffixes=("", "_row"))

    @cached_property
    def _effects(self) -> pd.DataFrame:
        metric, pooling = self.metric, self.about.pooling.get(self.metric)

        def get_signed_score(replicate: Replicate) -> float:
            return self.sign * replicate.metrics[metric]

        def get_scored(replicate: Replicate) -> Scored:
            return compute_jackknife(
                replicate.metrics[metric], metric, self._read_patient_rows(replicate.trial), pooling
            )

        ranges = [get_param_column(name) for name in self.about.ranges]
        # The finalists of `auto` have similar parameters, so they would show no effect.
        entries = [] if self.about.sampler == "auto" else self._entries
        table = build_effects_table(
            entries,
            self.ranking[: len(entries)],
            self.searched,
            ranges,
            get_signed_score,
            get_scored,
        )
        table.insert(0, "sweep", self.name)
        return table

    @cached_property
    def _noise(self) -> Noise | None:
        if self.ranked.empty:  # then the metric may have no column
            return None
        runs = self.ranked[self.ranked[self.metric].abs() < math.inf]
        if runs.empty:
            return None
        scores = collect_scores(self._entries, self.about.objective)
        inliers = remove_outliers({run: s for run, s in scores.items() if math.isfinite(s)})
        runs = runs[runs["configuration"].isin({run[0] for run in inliers})]
        # In units of the largest score, since the square of 1e200 overflows.
        unit = float(runs[self.metric].abs().max()) or 1.0
        noise = estimate_replicate_noise(
            runs["configuration"], runs["fold"], runs[self.metric] / unit
        )
        return replace(noise, deviation=unit * noise.deviation) if noise else None

    @cached_property
    def _read_patient_rows(self) -> Callable[[int], pd.DataFrame]:
        return cache(lambda trial: read_rows(self.read_file(trial, "patients.csv")))

    def _compare(
        self,
        compared: RankedConfiguration,
        reference: RankedConfiguration,
        candidate_count: int = 1,
    ) -> Difference:
        """Compare two configurations on the folds and seeds that both have."""
        if compared is reference:
            return Difference(0.0, None, None, 0)
        metric, pooling = self.metric, self.about.pooling.get(self.metric)
        replicate_maps = [
            {(r.fold, r.seed): r for r in entry.replicates} for entry in (compared, reference)
        ]
        shared = replicate_maps[0].keys() & replicate_maps[1].keys()
        if not shared:
            return Difference(math.nan, None, None, 0)

        def compare_on(fold_seeds: Collection[tuple[int, int]]) -> Difference:
            runs = [
                {
                    p: Run(
                        by_fold_seed[p].metrics[metric],
                        self._read_patient_rows(by_fold_seed[p].trial),
                    )
                    for p in fold_seeds
                }
                for by_fold_seed in replicate_maps
            ]
            chosen, other = (pool_runs(by_fold_seed, metric, pooling) for by_fold_seed in runs)
            return compare_on_folds(chosen, other, self.sign, candidate_count)

        noise = self._noise
        if self.about.budget is None or noise is None or len(shared) > _MAX_PAIRS_FOR_POOLED_NOISE:
            return compare_on(shared)
        first_pair = compare_on([min(shared)])
        return add_noise_interval(
            compare_on(shared).mean, len(shared), first_pair, noise, candidate_count
        )


def build_trials_frame(
    rows: Sequence[tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, float]]],
) -> pd.DataFrame:
    """Build `Results.trials` from each trial's COLUMNS, parameters and last metrics."""
    first = rows[0][1] if rows else {}
    varied = {name for _, params, _ in rows for name in params if params[name] != first.get(name)}
    records = []
    for columns, params, metrics in rows:
        values = {
            get_param_column(n): _make_groupable(v) if n in varied else v for n, v in params.items()
        }
        records.append({**columns, **values, **metrics})
    frame = pd.DataFrame(records, columns=None if records else COLUMNS)
    return frame.sort_values("trial", ignore_index=True)


def _make_groupable(value: Any) -> Any:
    """Convert a list, dict or None to text, which pandas can group by and does not treat as NaN."""
    return str(value) if isinstance(value, list | dict | None) else value
