import base64
import re
from dataclasses import fields

import pandas as pd
import pytest

from analysis.figures.style import panels
from analysis.report import ReportConclusion, ReportContent, Verdict, render_report
from analysis.sections import Section
from harness.synthetic_results import make_synthetic_results, make_trial_record
from tests.support.browser import parse_table_cells


def render_page(results, **overrides):
    names = overrides.keys() & {field.name for field in fields(ReportConclusion)}
    conclusion = ReportConclusion(**{name: overrides.pop(name) for name in names})
    return render_report(results, ReportContent(**overrides), conclusion)


def parse_ranking(html):
    return parse_table_cells(html.partition('id="ranking"')[2])


def test_ranking_shows_intervals_ties_and_declared_reference():
    scores = {"a": [1.0, 2.0, 3.0], "base": [2.0, 0.0, 1.0], "far": [-9.0, -8.1, -6.9]}
    trials = [
        make_trial_record(
            label, score, seed, metrics={"val/chance": 0.5, "val/score_untrained": 0.0}
        )
        for label in scores
        for seed, score in enumerate(scores[label])
    ]
    results = make_synthetic_results(
        *trials, seeds=[0, 1, 2], references={"val/score": "val/chance"}
    )
    assert parse_ranking(render_page(results)) == [
        ["rank", "trial", "configuration", "val/score", "val/chance", "gap to the best", ""],
        ["1", "0", "a", "2.000 ± 2.5", "0.5000", "", ""],
        [
            "2",
            "3",
            "base",
            "1.000 ± 2.5",
            "0.5000",
            "-1.0 (-7.2 to +5.2)",
            "baseline, tied with the best",
        ],
        [
            "3",
            "6",
            "far",
            "-8.000 ± 2.6",
            "0.5000",
            "-10.00 (-10.36 to -9.64)",
            "worse than val/chance",
        ],
    ]


def test_ranking_escapes_labels_and_has_no_tie_without_noise():
    html = render_page(
        make_synthetic_results(
            make_trial_record("a", 0.001), make_trial_record(r"<script>$\bad$", -882.0)
        )
    )
    assert parse_ranking(html)[2] == ["2", "1", r"&lt;script&gt;$\bad$", "-882.0", "-882", ""]


def test_report_adds_method_sections_and_omits_empty_sections():
    def iter_sections(results):
        yield Section("Own", "Caption.", table=pd.DataFrame({"m": [1.0], "m ±": [0.25]}))
        yield Section("No figure", figure=None)
        yield Section("No picture", picture="missing")

    html = render_page(
        make_synthetic_results(make_trial_record("a", 1.0)),
        method_sections=iter_sections,
        best_trial=0,
    )
    headings = ["Recommendation", "Ranking", "Learning curves", "Own", "Settings and splits"]
    assert re.findall("<h2>(.*)</h2>", html) == headings
    assert 'class="number">1.000 ± 0.25</td>' in html
    assert "left out" not in html


@pytest.mark.parametrize(
    ("with_scans", "synthetic", "is_shown"),
    [(False, False, False), (True, False, True), (False, True, True)],
)
def test_report_shows_best_trial_images_and_real_scans_only_on_request(
    with_scans, synthetic, is_shown
):
    trials = [
        make_trial_record("a", 1.0, n, files={"pictures/p.png": f"picture {n}".encode()})
        for n in (0, 1)
    ]
    html = render_page(
        make_synthetic_results(*trials, synthetic=synthetic),
        with_scans=with_scans,
        best_trial=1,
        method_sections=lambda results: [Section("Scans", picture="p")],
    )
    images = re.findall('class="scans".*base64,(.*)"', html)
    assert list(map(base64.b64decode, images)) == ([b"picture 1"] if is_shown else [])
    assert ("Images of real scans are left out" in html) != is_shown


def test_report_lists_every_test_set_evaluation():
    uses = [
        {"time": "May", "label": "a", "seeds": [1, 2], "verdict": "worse", "sweep": "sibling"},
        {"time": "June", "label": "b", "seeds": [1, 2, 3], "verdict": None, "sweep": None},
    ]
    verdict = Verdict(
        "It is better.", pd.DataFrame(), candidate_count=1, seed_count=2, outdated=True
    )
    html = render_page(make_synthetic_results(), verdict=verdict, test_uses=uses)
    assert "It is better." in html
    assert "tested (outdated)" in html
    assert "The test patients have been scored 2 times" in html
    assert re.findall("<li>(.*?)</li>", html) == [
        "May, by the sweep sibling: a, 2 models: worse",
        "June: b, 3 models: not finished",
    ]
    assert "been scored" not in render_page(
        make_synthetic_results(), verdict=verdict, test_uses=uses[1:]
    )


@pytest.mark.parametrize("trials", [[], [make_trial_record("a", 1.0, state="unfinished")]])
def test_report_states_that_no_configuration_is_complete(trials):
    html = render_page(make_synthetic_results(*trials), remaining_trial_count=3)
    assert "No configuration is complete" in html
    assert "still to run: 3" in html


def test_confirmed_report_states_rerun_count_and_marks_recommendation():
    results = make_synthetic_results(
        make_trial_record("a", 2.0),
        make_trial_record("b", 1.0),
        make_trial_record("base", 0.0),
        quick=True,
    )
    html = render_page(results, verdict=Verdict("", pd.DataFrame(), 1, 5), recommended="b")
    assert "1 of the 2 other configurations" in html
    assert "The rest were not rerun" in html
    assert "--quick" in html
    assert "from before the reruns" in html
    assert "Written 20" in html
    assert [row[-1] for row in parse_ranking(html)[1:]] == ["", "recommended", "baseline"]
    assert "not shown to be better" not in html
    verdict = Verdict("", pd.DataFrame(), 2, 5, inconclusive=True)
    html = render_page(results, verdict=verdict, recommended="b")
    assert "The rest" not in html
    assert "not shown to be better than the baseline" in html


@pytest.mark.parametrize(
    ("score", "recommended", "opening"),
    [
        (2.0, "a", "<strong>a</strong> gains +1 in val/score over the baseline"),
        (0.0, "base", "<strong>base</strong>, the baseline. No other configuration ranks above"),
    ],
)
def test_report_opens_with_winner_and_counts_scores_below_reference(score, recommended, opening):
    trials = [
        make_trial_record(n, s, metrics={"val/chance": 1.5})
        for n, s in [("a", score), ("base", 1.0)]
    ]
    html = render_page(
        make_synthetic_results(*trials, references={"val/score": "val/chance"}),
        recommended=recommended,
    )
    assert opening in html
    assert f"{1 if score > 1.5 else 2} of the 2 configurations scored worse than" in html


def test_details_list_validation_scores_and_training_loss():
    metrics = {"val/dice_lv": 0.25, "val/dice_attacked": 0.125, "train/loss": 0.5}
    scores = {"lucky": 3.0, "a": 2.0, "base": 1.0}
    html = render_page(
        make_synthetic_results(
            *(make_trial_record(n, s, metrics=metrics) for n, s in scores.items())
        ),
        recommended="a",
    )
    assert "Candidate: a." in html
    assert parse_table_cells(html.partition("in detail")[2]) == [
        ["metric", "candidate", "baseline"],
        ["val/score", "2.000", "1.000"],
        ["val/dice_lv", "0.2500", "0.2500"],
        ["val/dice_attacked", "0.1250", "0.1250"],
        ["train/loss", "0.5000", "0.5000"],
    ]


def test_section_hides_figure_that_it_replaces():
    section = Section("Own", figure=panels()[0], replaces="Learning curves")
    html = render_page(
        make_synthetic_results(make_trial_record("a", 1.0)),
        method_sections=lambda results: [section],
    )
    assert "<h2>Own" in html
    assert "Learning curves" not in html


@pytest.mark.parametrize(("metrics", "epoch"), [({}, "last"), ({"train/best_epoch": 3}, "best")])
def test_ranking_states_which_epoch_is_scored(metrics, epoch):
    html = render_page(make_synthetic_results(make_trial_record("a", 1.0, metrics=metrics)))
    assert f"Validation scores at the {epoch} epoch" in html
