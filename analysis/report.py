"""The report: one self-contained page about a sweep, which names no patient and no path."""

import base64
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import jinja2
import pandas as pd

from analysis import findings
from analysis.figures import general
from analysis.figures.page import PageImages, render_page_images
from analysis.results import BEST_EPOCH, Results
from analysis.sections import Section

_MAX_ROWS = 30


@dataclass(frozen=True, eq=False)
class Verdict:
    """The result of `medsweep confirm`, as the report shows it."""

    message: str
    reruns: pd.DataFrame  # a row for each configuration, as in a `Section`'s table
    candidate_count: int  # configurations that were rerun, excluding the baseline
    seed_count: int
    differing_epochs: tuple[int, int] | None = (
        None  # the reruns' epochs and the search's, if unequal
    )
    test_scores: Sequence[Section] = ()  # a table for all test patients, then one for each group
    inconclusive: bool = False  # no detectable difference between the chosen one and the baseline
    outdated: bool = False  # whether it no longer decides the recommendation; `message` has why


@dataclass(frozen=True, eq=False, kw_only=True)
class ReportConclusion:
    """The recommended configuration, and the evidence for it.

    Attributes:
        recommended: the id of the recommended configuration.
        verdict: None if the sweep is not confirmed.
        cannot_confirm: why `medsweep confirm` would give no verdict, or None if it would give one.
        test_uses: each test-set evaluation, with a `time`, a `label`, `seeds`, a `verdict` (None
            if unfinished) and a `sweep` (None for this sweep).
        edge_messages: whether the best values are at the edges of their ranges.
    """

    recommended: str | None = None
    verdict: Verdict | None = None
    cannot_confirm: str | None = None
    test_uses: Sequence[Mapping[str, Any]] = ()
    edge_messages: Sequence[str] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class ReportContent:
    """The description of a sweep, and the sections that the report adds to the general ones.

    Attributes:
        description: what was searched, and on which data.
        settings: the rows of the table that ends the page.
        remaining_trial_count: the trials still to run, including those not yet proposed.
        search_sections: sections on the progress of the search. They precede the general ones.
        method_sections: returns the method's sections, which follow the general ones.
        best_trial: the number of the trial whose images are shown.
        with_scans: whether to show images of real scans. Synthetic scans are always shown.
    """

    description: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    remaining_trial_count: int = 0
    search_sections: Sequence[Section] = ()
    method_sections: Callable[[Results], Iterable[Section]] | None = None
    best_trial: int | None = None
    with_scans: bool = False


def render_report(results: Results, content: ReportContent, conclusion: ReportConclusion) -> str:
    """Return the report as HTML."""
    recommended = conclusion.recommended
    # Matplotlib warns of each character in a user's names that its font lacks.
    with warnings.catch_warnings(action="ignore"):
        sections = [*content.search_sections, *general.sections(results, recommended)]
        if content.method_sections:
            sections += content.method_sections(results)
        replaced = {section.replaces for section in sections if section.figure is not None}
        sections = [section for section in sections if section.title not in replaced]
        blocks = [_build_block(section, results, content.best_trial) for section in sections]
    blocks = [block for block in blocks if block["images"] or block["table"] is not None]
    can_show_scans = content.with_scans or results.about.synthetic
    visible_blocks = [block for block in blocks if can_show_scans or not block["shows_scans"]]
    labels = dict(zip(results.trials["configuration"], results.trials["label"], strict=True))
    baseline = next(iter(results.trials["configuration"][results.trials["baseline"]]), None)
    return _load_template().render(
        results=results,
        states=results.trials["state"].value_counts().to_dict(),
        remaining_trial_count=content.remaining_trial_count,
        max_rows=_MAX_ROWS,
        scored_epoch="best" if BEST_EPOCH in results.trials else "last",
        ranking=None if results.ranking.empty else _build_ranking_table(results, recommended),
        blocks=visible_blocks,
        has_omitted_images=len(visible_blocks) < len(blocks),
        settings=content.settings,
        description=content.description,
        edge_messages=conclusion.edge_messages,
        verdict=conclusion.verdict,
        test_uses=conclusion.test_uses,
        labels=labels,
        recommended=recommended,
        baseline=baseline,
        below_reference_count=len(_find_rows_below_reference(results)),
        cannot_confirm=conclusion.cannot_confirm,
        forest=_build_forest_plot(results),
        gain=_format_best_gain(results),
        findings=findings,
        today=date.today(),
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "cell": _format_cell,
        "with_intervals": _merge_interval_columns,
        "base64": lambda png: base64.b64encode(png).decode(),
    }
    environment.tests["a_number"] = _is_number
    return environment.get_template("report.html")


def _format_best_gain(results: Results) -> str | None:
    """Return the best configuration's gain over the baseline, as text.

    Returns None if the baseline is not ranked, or ranks first.
    """
    if not results.ranking["baseline"][1:].any():
        return None
    return findings.format_gain(*results.against_baseline(1).loc[0, ["gain", "low", "high"]])


def _build_forest_plot(results: Results) -> list[dict[str, Any]]:
    """Return the rows of the forest plot of gains over the baseline.

    Their x coordinates are in percent of the plot's width.
    """
    if not results.ranking["baseline"].any():
        return []
    gains = results.against_baseline(_MAX_ROWS)
    gains = gains[gains["gain"].abs() < math.inf]
    values = pd.DataFrame({n: gains[n].fillna(gains["gain"]) for n in ("gain", "low", "high")})
    values["zero"] = 0.0
    min_value, max_value = values.min(axis=None), values.max(axis=None)
    coordinates = (2 + 96 * (values - min_value) / (max_value - min_value or 1)).round(1)
    texts = [findings.format_gain(row.gain, row.low, row.high) for row in gains.itertuples()]
    marks = zip(texts, results.ranking["baseline"][gains.index], strict=True)
    texts = ["baseline" if is_baseline else text for text, is_baseline in marks]
    return coordinates.assign(label=gains["label"], text=texts).to_dict("records")


def _build_block(section: Section, results: Results, best_trial: int | None) -> dict[str, Any]:
    """Return the template's variables for `section`, with its figure or image as PNG bytes."""
    images = table = None
    if section.figure is not None:
        images = render_page_images(section.figure)
    if section.picture is not None and best_trial is not None:
        png = results.read_file(best_trial, f"pictures/{section.picture}.png")
        images = PageImages(png) if png else None
    if section.table is not None:
        table = section.table.head(_MAX_ROWS)
    return {
        "title": section.title,
        "caption": section.caption,
        "images": images,
        "table": table,
        "omitted_row_count": 0 if section.table is None else len(section.table[_MAX_ROWS:]),
        "shows_scans": section.picture is not None,
    }


def _build_ranking_table(results: Results, recommended: str | None) -> pd.DataFrame:
    """Return the best configurations and the baseline, with each objective and its reference."""
    ranking, about = results.ranking, results.about
    metrics = []
    for objective in about.objective:
        metrics.append(objective)
        if about.references.get(objective) in ranking:
            metrics.append(about.references[objective])
    means = results.means(*metrics).drop(columns="sweep")
    # Identical seeds measure no noise in an objective.
    table = _merge_interval_columns(
        means.replace({f"{name} ±": 0.0 for name in about.objective}, math.nan)
    )
    table.insert(0, "rank", ranking.index + 1)
    table.insert(1, "trial", ranking["trial"])
    is_recommended = ranking["configuration"] == recommended
    marks = {
        "recommended": set(ranking.index[is_recommended]),
        "baseline": set(ranking.index[ranking["baseline"]]),
    }
    if len(about.objective) > 1:
        marks["Pareto"] = set(ranking.index[ranking["pareto"]])
    else:
        ties = enumerate(results.ties(_MAX_ROWS))
        marks["tied with the best"] = {row for row, tied in ties if tied and row > 0}
        gaps = [findings.format_gain(g.mean, g.low, g.high) for g in results.gaps(_MAX_ROWS)]
        table["gap to the best"] = pd.Series(["", *gaps[1:]]).reindex(table.index, fill_value="")
    run_counts = ranking["configuration"].map(results.ranked["configuration"].value_counts())
    if run_counts.nunique() > 1:
        table.insert(3, "runs", run_counts)
    marks[f"worse than {about.references.get(results.metric)}"] = _find_rows_below_reference(
        results
    )
    table[""] = [", ".join(mark for mark in marks if row in marks[mark]) for row in ranking.index]
    return table[(ranking.index < _MAX_ROWS) | ranking["baseline"] | is_recommended]


def _find_rows_below_reference(results: Results) -> set[int]:
    """Return the rows of the ranking that score worse than the objective's reference metric."""
    ranking, reference = results.ranking, results.about.references.get(results.metric)
    if reference not in ranking:
        return set()
    return set(ranking.index[results.sign * (ranking[results.metric] - ranking[reference]) < 0])


def _merge_interval_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Merge each column `NAME ±` into the column `NAME`, and rename `label` to `configuration`."""
    table = table.copy()
    for name in [name for name in table if f"{name} ±" in table]:
        table[name] = [
            _format_cell(mean)
            if math.isnan(half_width)
            else f"{_format_cell(mean)} ± {half_width:.2g}"
            for mean, half_width in zip(table[name], table.pop(f"{name} ±"), strict=True)
        ]
    return table.rename(columns={"label": "configuration"})


def _format_cell(value: Any) -> str:
    return f"{value:#.4g}" if isinstance(value, float) else str(value)


def _is_number(value: Any) -> bool:
    """Return whether `value` is a number, with or without an interval. Such cells do not wrap."""
    return re.fullmatch(r"([-+.,\d ±()e]|to)+", _format_cell(value)) is not None
