import pytest

from spaces.errors import SpaceError
from spaces.loader import list_bundled_spaces, load_space, parse_override

SPACE = """
trainable = "model.py:Model"
objective = { "val/auc" = "max" }
epochs = 100
[data]
dataset = "brats"
path = "scans"
size = 240
[params]
a = [1, 2]
b = 0.5
[quick]
epochs = 6
data.size = 64
params.b = 0.25
"""


@pytest.fixture
def space_file(tmp_path):
    (path := tmp_path / "my.toml").write_text(SPACE)
    return path


def parse_overrides(*texts):
    return [parse_override(text) for text in texts]


def test_alpha_grid_has_the_published_points():
    space = load_space("alpha_grid", overrides=parse_overrides("data.path=x")).space
    points = {tuple(params.values()) for _, params in space.iter_points()}
    assert points == {(a, b, c) for a in (0.1, 1) for b in (0, 1, 10) for c in (0, 1, 10)}
    assert space.get_baseline_point() == ("", {"alpha0": 0.1, "alpha1": 10, "alpha2": 10})
    assert (space.epochs, space.data.size) == (100, 240)


def test_strategies_has_every_variant_and_three_label_fractions():
    points = [
        (v, p.get("labelled_fraction")) for v, p in load_space("strategies").space.iter_points()
    ]
    supervised = ("random_supervised", "learned_supervised", "supervised", "supervised_plain")
    expected = [(name, fraction) for name in supervised for fraction in (0.1, 0.3, 1)]
    others = "random", "learned", "simclr", "learned_pair_supervised"
    assert set(points) == {*expected, *((name, None) for name in others)}


@pytest.mark.parametrize("name", list_bundled_spaces())
def test_bundled_space_without_data_is_synthetic_and_quick(name):
    loaded = load_space(name)
    assert loaded.synthetic
    assert loaded.space == load_space(name, quick=True).space
    assert not load_space(name, overrides=parse_overrides("data.path=x")).synthetic


def test_user_space_requires_data_path(space_file):
    space_file.write_text(SPACE.replace('path = "scans"', ""))
    with pytest.raises(SpaceError, match=r"data\.path is missing"):
        load_space(str(space_file))


def test_overrides_take_precedence_over_quick_and_file(space_file):
    space = load_space(str(space_file), True, parse_overrides("epochs=2", "params.a=[3]")).space
    assert (space.epochs, space.data.size, space.params) == (2, 64, {"a": [3], "b": 0.25})
    assert load_space(str(space_file)).space.epochs == 100


def test_relative_paths_resolve_against_file_or_working_directory(
    space_file, tmp_path, monkeypatch
):
    (working_directory := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(working_directory)
    space = load_space(str(space_file), overrides=parse_overrides("data.split=s.json")).space
    assert space.data.path == str(tmp_path / "scans")
    assert space.data.split == str(working_directory / "s.json")
    assert space.trainable == f"{tmp_path / 'model.py'}:Model"


def test_load_accepts_bom_and_crlf(space_file):
    expected = load_space(str(space_file)).space
    space_file.write_bytes(b"\xef\xbb\xbf" + SPACE.replace("\n", "\r\n").encode())
    assert load_space(str(space_file)).space == expected


@pytest.mark.parametrize(
    ("text", "override"),
    [
        ("params.tau=1e-4", (("params", "tau"), 1e-4)),
        ("sampler = tpe", (("sampler",), "tpe")),
        ('objective."val/dice"="max"', (("objective", "val/dice"), "max")),
        ("params.a={low=1, high=2}", (("params", "a"), {"low": 1, "high": 2})),
    ],
)
def test_parse_override_returns_path_and_value(text, override):
    assert parse_override(text) == override


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["epoch=3"], "epoch is not a key. Did you mean epochs"),
        (["epochs=true"], "epochs should be an integer"),
        (["epochs=0"], "epochs should be greater"),
        (["params.a=[]"], "params.a is empty"),
        (["params.a=nan"], "params.a should be finite"),
        (["params.a=[1,"], "Values are TOML"),
        (["params.a"], "PATH=VALUE"),
        (["params.a={low=1,hihg=2}"], "Did you mean high"),
        (["params.a={low=2,high=1}"], "low below high"),
        (["params.a={low=0,high=1,log=true}"], "low above 0"),
        (["params.a={low=0,high=1}", "sampler=grid"], "a grid needs a list"),
        (["sampler=tpe"], "trials or budget must be given"),
        (["pruner=median", 'objective={a="max",b="min"}'], "several objectives"),
        (["baseline.variant=x"], "baseline.variant"),
        (['data.path=""'], "data.path is empty"),
        ([f"params.{n}={list(range(100))}" for n in "pqrstu"], "the limit is 100,000"),
    ],
)
def test_space_error_names_key_and_remedy(space_file, texts, message):
    with pytest.raises(SpaceError, match=message):
        load_space(str(space_file), overrides=parse_overrides(*texts))


def test_unknown_space_error_suggests_closest_name():
    with pytest.raises(SpaceError, match="Did you mean alpha_grid"):
        load_space("alpha_grd")


def test_sampler_override_converts_bundled_budget_to_trials():
    space = load_space("unet_search", overrides=[parse_override("sampler=tpe")]).space
    assert (space.trials, space.budget) == (8, None)
