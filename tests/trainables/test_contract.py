import re
from pathlib import Path

import pytest

from harness.toy import Toy
from trainables import contract
from trainables.contrastive import Contrastive
from trainables.errors import InputError
from trainables.ortho_unet import OrthoUNet
from trainables.runtime.capabilities import OPTIONAL_ATTRIBUTES, OPTIONAL_METHODS

PROTOCOLS = {
    "check": contract.ChecksConfig,
    "check_scored": contract.ChecksScoredData,
    "finish": contract.Finishing,
    "largest_components": contract.KeepsLargestComponents,
    "number_format": contract.NamesNumberFormat,
    "predict": contract.Predicting,
    "predictor": contract.Exportable,
}


@pytest.mark.parametrize("method", OPTIONAL_METHODS)
def test_optional_protocol_matches_class_and_instance(method):
    cls = type("Able", (), {method: lambda *_: None})
    for target in (cls, cls()):
        assert [name for name, p in PROTOCOLS.items() if isinstance(target, p)] == [method]
    assert any(isinstance(cls, PROTOCOLS[method]) for cls in (Contrastive, OrthoUNet))
    assert not isinstance(Toy, PROTOCOLS[method])


def test_manual_lists_exactly_the_optional_members():
    manual = (Path(__file__).parents[2] / "docs/own-class.md").read_text()
    section = manual.split("## Optional members")[1].split("\n## ")[0]
    documented_names = re.findall(r"^\| (?:static )?`(\w+)", section, re.MULTILINE)
    assert documented_names == [*OPTIONAL_METHODS, *OPTIONAL_ATTRIBUTES]


@pytest.mark.parametrize(("kind", "columns"), [("median", ["a"]), ("auc", ["a"]), ("auc", "ab")])
def test_invalid_pooling_is_rejected(kind, columns):
    with pytest.raises(InputError, match="Pooling"):
        contract.Pooling(kind, columns)
