import pytest
import torch

from harness.fake_cuda.memory import FakeGpu
from harness.fake_cuda.mode import FakeCuda
from search.backend.readiness import inspect_node
from trainables.runtime import gpus
from trainables.runtime.device import get_default_device


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def set_output(text):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return set_output


@pytest.mark.parametrize(
    ("listing", "remedy"),
    [
        ("Tesla V100, 7.0, 580.65.06", "V100 with driver 580.65.06: install .* CUDA 12.6"),
        ("A100, 8.0, 550.54", "550.54: install .* CUDA 12.6"),
        ("A100, 8.0, 470.1", "update the driver to 525 or later, and install .* CUDA 12.6"),
        ("B200, 10.0, 570.1", "update the driver to 580 or later, and install .* CUDA 13.0"),
        ("Tesla K80, 3.7, 470.1", "no release of torch"),
        ("Failed to initialize NVML", "no GPU or no driver"),
    ],
)
def test_visible_but_unusable_gpu_is_rejected(nvidia_smi, listing, remedy):
    nvidia_smi(listing)
    with FakeCuda(FakeGpu(kernel_error="CUDA error: no kernel image is available")):
        assert torch.cuda.device_count() == 1
        with pytest.raises(gpus.UnusableGpuError, match=rf"GPU 0 \(.*no kernel image.*{remedy}"):
            get_default_device()


def test_out_of_memory_gpu_is_not_unusable():
    with FakeCuda(FakeGpu(gigabytes=0)):
        assert gpus.verify_gpu() is False
    with FakeCuda():
        assert gpus.verify_gpu() is True


def test_undetected_gpus_give_warning_unless_hidden_by_user(nvidia_smi, monkeypatch):
    assert gpus.get_undetected_gpu_warning() is None
    nvidia_smi("H100, 9.0, 580.1")
    assert "sees no GPU" in gpus.get_undetected_gpu_warning()
    assert "cu130" in gpus.get_undetected_gpu_warning()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.get_undetected_gpu_warning() is None


def test_exclusive_process_gpu_is_not_shared(nvidia_smi):
    with FakeCuda():
        assert inspect_node(1, None, {}).free_bytes == [80 * 2**30]
        nvidia_smi("Exclusive_Process")
        assert inspect_node(1, None, {}).free_bytes == [0]


def test_inspect_node_reports_missing_or_changed_scan(tmp_path):
    (scan := tmp_path / "a.nii").write_text("abc")
    assert inspect_node(0, None, {str(scan): 3}).core_count
    for files in ({str(scan): 4}, {str(tmp_path / "b.nii"): 3}):
        assert ".nii cannot be read there, or differ in size" in inspect_node(0, None, files)
