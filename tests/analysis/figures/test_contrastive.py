import pytest

from analysis.figures import contrastive, general
from harness.synthetic_results import make_synthetic_results, make_trial_record


def test_sections_show_reference_lines_and_mask_error():
    metrics = {"val/auc": 0.9, "val/auc_untrained": 0.6, "val/mask_error": 0.5}
    params = {"alpha0": 0.0, "labelled_fraction": 0.3}
    curves, errors, image_section = contrastive.sections(
        make_synthetic_results(make_trial_record("a", 1.0, params=params, metrics=metrics))
    )
    assert {line.get_label(): line.get_ydata()[0] for line in curves.figure.axes[0].lines} == {
        "a": 0.9,
        "untrained encoder": 0.6,
        "best supervised, 30% of labels": 0.9,
    }
    assert errors.table["val/mask_error"].tolist() == [0.5]
    assert "Published: 0.52" in errors.caption
    assert image_section.picture == "perturbations"


def test_auc_by_variant_draws_low_ranked_baseline_with_shared_colours():
    metrics = {"val/auc": 0.9, "val/auc_untrained": 0.6}
    params = {"alpha0": 1.0, "labelled_fraction": 0.3}
    labels = [*"abcdefghij", "base"]
    results = make_synthetic_results(
        *(make_trial_record(n, -i, params=params, metrics=metrics) for i, n in enumerate(labels))
    )
    auc_colours, general_colours = (
        {line.get_label(): line.get_color() for line in draw(results).axes[0].lines}
        for draw in (contrastive.auc_by_variant, general.learning_curves)
    )
    assert "base (baseline)" in general_colours
    assert general_colours.items() <= auc_colours.items()


@pytest.mark.parametrize("trials", [[], [make_trial_record("a", 1.0)]])
def test_figures_are_none_without_contrastive_metrics(trials):
    assert contrastive.auc_by_variant(make_synthetic_results(*trials)) is None
    assert contrastive.mask_errors(make_synthetic_results(*trials)) is None
