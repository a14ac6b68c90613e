"""Whole commands in this process, on a real or fake GPU."""

from pathlib import Path

import pytest
import torch

from harness.fake_cuda.memory import FakeGpu
from harness.fake_cuda.mode import FakeCuda
from harness.launching import TOY
from search.backend.in_process import InProcessBackend
from search.sweep.study import read_trials
from tests.support.commands import make_set_flags
from trainables.data.phantoms.brain import write_brains

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[3] / "examples"
GPU_BACKEND = InProcessBackend(device=torch.device("cuda"))
SMALL = make_set_flags("data.size=32", "params.width=2", "params.batch_size=64")


@pytest.mark.parametrize("space", ["alpha_grid", "ortho_lambda"])
def test_bundled_method_is_timed_trained_and_confirmed(medsweep, gpu, tmp_path, space):
    flags = "--space", space, *SMALL, "--epochs", 1, "--trials", 2, "--out", "sweep"
    name = torch.cuda.get_device_name()
    assert f"s on {name}." in medsweep("launch", *flags, "--dry-run", backend=GPU_BACKEND)
    medsweep("launch", *flags, backend=GPU_BACKEND)
    [environment] = read_trials(tmp_path / "sweep")[0].environments
    assert environment.device == name and environment.precision in ("bfloat16", "float16")
    output = medsweep("confirm", "sweep", "--seeds", 2, "--top", 1, backend=GPU_BACKEND)
    assert "On the test patients" in output and "failed" not in output


def test_check_runs_model_on_gpu(medsweep, gpu, tmp_path):
    write_brains(tmp_path / "scans", patient_count=6, shape=(12, 32, 32))
    flags = "--space", "tumour_mlp.toml", "--data", "scans"
    for name in ("tumour_mlp.toml", "tumour_mlp.py"):
        (tmp_path / name).write_text((EXAMPLES / name).read_text())
    assert f"scores on {torch.cuda.get_device_name()}" in medsweep("check", *flags)
    model = tmp_path / "tumour_mlp.py"
    model.write_text(model.read_text().replace(".to(self.device)", ""))
    assert "same device" in medsweep("check", *flags, status=1)


def test_unusable_gpu_stops_sweep_before_training(medsweep, tmp_path):
    with FakeCuda(FakeGpu(kernel_error="CUDA error: no kernel image is available")):
        output = medsweep("launch", "--space", TOY, "--out", "sweep", backend=GPU_BACKEND, status=1)
    assert "cannot use GPU 0" in output and "--gpus-per-trial 0" in output
    assert {(t.state, t.epochs) for t in read_trials(tmp_path / "sweep")} == {("unfinished", 0)}
