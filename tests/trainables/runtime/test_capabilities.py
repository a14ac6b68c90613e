import pytest
from torch import nn

from trainables.contrastive import Contrastive
from trainables.errors import InputError
from trainables.ortho_unet import OrthoUNet
from trainables.runtime.capabilities import (
    Capabilities,
    find_misspelt_hooks,
    get_capabilities,
    get_reporting,
    get_results_version,
    has_exact_resume,
)
from trainables.runtime.functions.adapter import FunctionTrainable


def make_class(base=nn.Module, **members):
    return type("Model", (base,), members)


def do_nothing(self):
    pass


@pytest.mark.parametrize("evaluate_fn", [None, do_nothing])
def test_get_capabilities_returns_those_of_function(evaluate_fn):
    capabilities = get_capabilities(FunctionTrainable(do_nothing, evaluate_fn))
    assert capabilities.controls_epoch_count
    assert capabilities.can_score_other_data == (evaluate_fn is not None)


def test_get_capabilities_returns_defaults_for_class():
    assert get_capabilities(make_class()) == Capabilities()


def test_get_capabilities_ignores_attribute_of_other_type():
    cls = make_class(medsweep_capabilities={"controls_epoch_count": True})
    assert get_capabilities(cls) == Capabilities()


@pytest.mark.parametrize("cls", [Contrastive, OrthoUNet])
def test_resumes_exactly_is_not_inherited(cls):
    classes = cls, make_class(cls), make_class(cls, resumes_exactly=True), make_class()
    assert list(map(has_exact_resume, classes)) == [True, False, True, False]


def test_results_version_defaults_to_1():
    classes = Contrastive, OrthoUNet, make_class(), make_class(results_version=3)
    assert list(map(get_results_version, classes)) == [1, 1, 1, 3]
    with pytest.raises(InputError, match="must be an integer"):
        get_results_version(make_class(results_version="2"))


@pytest.mark.parametrize(
    ("name", "member", "hook"),
    [
        ("finsh", do_nothing, "finish"),
        ("finsih", do_nothing, "finish"),
        ("predicter", do_nothing, "predictor"),
        ("checkScored", staticmethod(do_nothing), "check_scored"),
        ("chek", classmethod(do_nothing), "check"),
        ("resume_exactly", True, "resumes_exactly"),
        ("result_version", 2, "results_version"),
        ("reference_line", {}, "reference_lines"),
    ],
)
def test_misspelt_hook_is_reported(name, member, hook):
    [message] = find_misspelt_hooks(make_class(**{name: member}))
    assert message.startswith(f"Model.{name} is never used by medsweep. Did you mean {hook}?")


def test_unrelated_members_are_not_reported_as_misspelt():
    names = "predict_batch", "_finish", "checkpoint", "finished", "predicted", "pool", "cooling"
    helpers = make_class(**dict.fromkeys(names, do_nothing), checks=3)
    for cls in (helpers, make_class(finish=do_nothing, finsh=do_nothing), Contrastive, OrthoUNet):
        assert find_misspelt_hooks(cls) == []


def test_bundled_methods_declare_reporting():
    assert get_reporting(Contrastive) == {
        "sections": "analysis.figures.contrastive:sections",
        "pooling": {"val/auc": {"kind": "auc", "columns": ["label", "score"]}},
        "references": {"val/auc": "val/auc_untrained"},
    }
    assert get_reporting(OrthoUNet)["pooling"]["val/miou"] == {
        "kind": "mean_ratio",
        "columns": ["intersection_", "union_"],
    }


@pytest.mark.parametrize("pooling", ["max", do_nothing, {"max": nn.MaxPool2d}])
def test_unrelated_pooling_attribute_is_ignored(pooling):
    assert get_reporting(make_class(pooling=pooling)) == {
        "sections": None,
        "pooling": {},
        "references": {},
    }


@pytest.mark.parametrize(
    ("name", "value"),
    [("pooling", {"val/dice": "mean"}), ("report_sections", "figures"), ("reference_lines", ["a"])],
)
def test_malformed_declaration_is_rejected(name, value):
    with pytest.raises(InputError, match=f"Model.{name}"):
        get_reporting(make_class(**{name: value}))
