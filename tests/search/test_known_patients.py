"""A sweep on one case of a BraTS 2021 pair is no independent model for the other case."""

import json
import shutil

import pytest

from tests.trainables.data.writing import write_cases

TRAIN_CASE, OTHER_CASE = "BraTS2021_00008", "BraTS2021_01559"
SPLIT = {"train": [TRAIN_CASE], "val": ["BraTS2021_00002"], "test": ["BraTS2021_00003"]}
SPACE = """
trainable = "trainables.ortho_unet:OrthoUNet"
objective = { "val/dice" = "max" }
epochs = 1
data = { dataset = "brats", size = 32, split = "split.json" }
params = { width = 2, batch_size = 4 }
"""


@pytest.fixture
def trained_sweep(medsweep, tmp_path):
    names = [OTHER_CASE, *(name for [name] in SPLIT.values())]
    write_cases(tmp_path / "scans", names, "{0}/{0}_flair.nii", "{0}/{0}_seg.nii")
    shutil.move(tmp_path / "scans" / OTHER_CASE, tmp_path / "other")
    (tmp_path / "split.json").write_text(json.dumps(SPLIT))
    (tmp_path / "space.toml").write_text(SPACE)
    medsweep("launch", "--space", "space.toml", "--data", "scans", "--out", "sweep")
    return tmp_path / "sweep"


def test_evaluate_rejects_other_case_of_training_patient(medsweep, trained_sweep):
    output = medsweep("evaluate", trained_sweep, "--data", "other", "--out", "out", status=2)
    assert "trained on 1 of these scans" in output and OTHER_CASE in output
