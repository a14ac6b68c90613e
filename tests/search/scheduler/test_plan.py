import dataclasses

import pytest

from harness.scripted_sweeps import load_plan
from spaces.errors import SpaceError
from spaces.loader import list_bundled_spaces, load_space


@pytest.mark.parametrize("name", list_bundled_spaces())
def test_bundled_space_is_valid_and_lists_baseline_first(name):
    plan = load_plan(name)
    assert plan.listed[0] == plan.baseline
    if (space := load_space(name).space).sampler == "grid":
        assert len(plan.listed) == len(list(space.iter_points()))


def test_baseline_outside_grid_is_extra_trial():
    assert len(load_plan("alpha_grid", "params.alpha0=[1]").listed) == 10
    assert len(load_plan("alpha_grid", "params.alpha0=[1, 1.0, 0.1]").listed) == 18


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "params.alpah0=1",
            "params.alpah0 is not a parameter of Contrastive. Did you mean alpha0?",
        ),
        ("baseline.tua=1", "baseline.tua is not a parameter"),
        ("params.tau=hot", 'params.tau should be a number, not "hot"'),
        ("params.tau=true", "params.tau should be a number"),
        ("params.width=[16, 1.5]", "params.width should be an integer, not 1.5"),
        ("params.tau=0", "params.tau must be above 0"),
        ("params.pooling=avg", "should be 'max' or 'mean'"),
        ("data.sise=64", "Did you mean size"),
        ("data.splt=a.json", "Did you mean split"),
        ("data.size=0", "data.size must be above 0"),
        ("data.dataset=brains", "should be one of brats"),
        ("trainable=nothing.py:A", "there is no file"),
        ("trainable=nothing:A", "No module named 'nothing'"),
        ("trainable=trainables.contrastive:Other", "Found: Contrastive"),
    ],
)
def test_invalid_setting_names_key(text, message):
    with pytest.raises(SpaceError) as caught:
        load_plan("alpha_grid", text)
    assert message in str(caught.value) and str(caught.value).startswith("alpha_grid")


@pytest.mark.parametrize("reference", ["faulty.py:Faulty", "faulty:Faulty"])
def test_plugin_includes_imported_files(faulty_space, reference):
    faulty_space.write_text(faulty_space.read_text().replace("faulty.py:Faulty", reference))
    (faulty_space.parent / "unused.py").write_text("")
    assert set(load_plan(faulty_space).plugin.compute_digests()) == {
        "faulty.py",
        "toy.py",
        "helpers/words.py",
    }


def test_plan_is_immutable():
    plan = load_plan("alpha_grid")
    assert (plan.with_space(seeds=3).space.seeds, plan.space.seeds) == (3, 1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.reader = None


def test_configuration_preserves_stored_id():
    plan = load_plan("alpha_grid")
    without_tau = {n: v for n, v in plan.baseline.params.items() if n != "tau"}
    continued = plan.reuse_stored_ids(
        [dataclasses.replace(plan.baseline, id="old", params=without_tau)]
    )
    assert continued.baseline.id == continued.listed[0].id == "old"
    assert continued.build_configuration("", plan.baseline.given).id == "old"
    assert continued.listed[1:] == plan.listed[1:]
