import pytest

from analysis.figures import unet
from harness.synthetic_results import make_synthetic_results, make_trial_record

HISTOGRAMS = [f"{n},{stage},0.1,5,16" for n in range(1, 19) for stage in ("before", "after")]
FILES = {
    "tables/similarity.csv": "\n".join(["layer,stage,cosine,count,fan_in", *HISTOGRAMS]).encode(),
    "tables/robustness.csv": b"attack,epsilon,metric,score\nfgsm,0.1,dice,0.5\npgd,0.1,dice,0.25",
}
METRICS = {
    "val/dice": 0.75,
    "similarity/bottleneck_std": 0.2,
    "similarity/layer_02_mean": 0.1,
    "similarity/layer_02_std": 0.3,
}


def test_sections_show_similarity_and_robustness():
    trials = [
        make_trial_record(
            f"lambda={x}", x, params={"ortho_lambda": x}, metrics=METRICS, files=FILES
        )
        for x in (0.0, 0.1)
    ]
    histograms, depth, weights, attacks, image_section = unet.sections(
        make_synthetic_results(*trials, searched=["ortho_lambda"])
    )
    assert histograms.figure.axes[2].get_title() == "layer 9, bottleneck"
    assert [line.get_ydata()[0] for line in depth.figure.axes[1].lines] == [0.3, 0.3, 0.25]
    assert weights.figure.axes[0].lines[0].get_ydata().tolist() == [0.0, 0.1]
    assert attacks.figure.axes[1].lines[0].get_ydata().tolist() == [0.75, 0.25]
    assert image_section.picture == "overlays"


@pytest.mark.parametrize(
    "trials", [[], [make_trial_record("a", 1.0)], [make_trial_record("a", 1.0, state="failed")]]
)
def test_sections_are_empty_without_unet_metrics(trials):
    assert [section.figure for section in unet.sections(make_synthetic_results(*trials))] == [
        None
    ] * 5
