"""`medsweep export` describes only the input that the model had."""

import json

import pytest

from tests.support.commands import write_model
from trainables.data.phantoms.brain import write_brains

PREDICTOR = "\n    def predictor(self):\n        return torch.nn.Identity()\n"


@pytest.mark.parametrize(("view", "input_shape"), [("slices", [1, 16, 16]), ("files", None)])
def test_export_has_preprocessing_only_for_slices_view(medsweep, tmp_path, view, input_shape):
    write_brains(tmp_path / "scans", patient_count=8, shape=(8, 16, 16))
    data = f'[data]\ndataset = "brats"\npath = "scans"\nsize = 16\nview = "{view}"'
    space = write_model(tmp_path, PREDICTOR, params="x = 1.0", head=data, top="import torch")
    medsweep("launch", "--space", space, "--out", "sweep")
    output = medsweep("export", "sweep", "--out", "model")
    preprocessing = json.loads((tmp_path / "model/config.json").read_text())["preprocessing"]
    assert (preprocessing and preprocessing["input_shape"]) == input_shape
    assert (tmp_path / "model/model.pt2").exists() == (view == "slices")
    assert ("model.pt2 is not written" in output) == (view == "files")
