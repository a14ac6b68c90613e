"""GPU behaviour of the bundled methods, as far as a fake CUDA device can verify it."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.operations import count_operations
from harness.fake_cuda.memory import FakeGpu
from harness.fake_cuda.mode import FakeCuda
from trainables.contract import Context
from trainables.contrastive import Contrastive
from trainables.data.readers.acdc import AcdcReader
from trainables.data.scans import View
from trainables.inference.prediction import Predictor, predict_view
from trainables.ortho_unet import OrthoUNet, evaluation
from trainables.runtime import checkpoints, profiling
from trainables.runtime.runner import create_model

pytestmark = pytest.mark.gpu
CUDA, V100 = torch.device("cuda"), {"capability": (7, 0)}


@pytest.fixture(autouse=True)
def cudnn_flags(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


@pytest.fixture
def build(brains, hearts):
    def build_model(method, train=None, **params):
        cls, data = (Contrastive, brains) if method == "contrastive" else (OrthoUNet, hearts)
        if cls is OrthoUNet:
            params |= {"orthogonality": method, "ortho_lambda": 0.1}
        config = cls.Config(width=2, batch_size=8, **params)
        return create_model(cls, config, Context(train or data.train.copy_head(16), CUDA, 2, 0))

    return build_model


def test_fake_cuda_raises_same_errors_as_cuda():
    with FakeCuda(FakeGpu(gigabytes=1e-6)) as gpu:
        x = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            x[1:] + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1000, device="cuda")
        assert x.sum().item() == x.cpu().numpy().sum() == 3
        assert gpu.waits.total() == 2


@pytest.mark.parametrize("method", ["contrastive", "soft", "conv", "cayley", "stiefel"])
def test_epoch_synchronises_once(build, method):
    with FakeCuda() as gpu:
        model = build(method)
        gpu.reset_counters()
        model.train_epoch(1)
        assert gpu.waits == {"to the host": 1}


@pytest.mark.parametrize(
    ("method", "max_extra_operations"),
    [("soft", 111), ("conv", 272), ("cayley", 261), ("stiefel", 297)],
)
def test_orthogonality_adds_few_operations(method, max_extra_operations):
    assert count_operations(method)[0] - count_operations("none")[0] <= max_extra_operations


@pytest.mark.parametrize("method", ["contrastive", "soft", "stiefel"])
def test_gpu_without_bf16_trains_in_fp16_with_loss_scale(build, method):
    with FakeCuda(FakeGpu(**V100)) as gpu:
        exact, model = build(method, precision="float32").train_epoch(1), build(method)
        model.precision.scaler.load_state_dict(model.state_dict()["loss_scale"] | {"scale": 256.0})
        assert model.precision.dtype == torch.float16
        losses = model.train_epoch(1)
        assert losses == pytest.approx(exact, rel=0.05)
        assert losses != exact
        assert gpu.operations["_amp_update_scale_"] >= 2
        state, resumed = checkpoints.round_trip_state(model.state_dict()), build(method)
        resumed.load_state_dict(state)
        assert resumed.precision.scaler.get_scale() == 256
    with FakeCuda():  # a trial may move to another kind of GPU
        build(method).load_state_dict(state)


def test_fp16_step_is_skipped_on_overflow(build):
    with FakeCuda(FakeGpu(**V100)):
        model = build("soft")
        model.precision.scaler.load_state_dict(model.state_dict()["loss_scale"] | {"scale": 1e30})
        before = [weight.detach().clone() for weight in model.net.parameters()]
        losses = model.step(model.images[:8].float(), model.masks[:8])
        assert losses["loss"].dtype == torch.float32
        assert losses["loss"].isfinite()
        assert all(map(torch.equal, before, model.net.parameters()))
        assert model.precision.scaler.get_scale() < 1e30


def test_fp16_attack_gradient_matches_float32(build):
    with FakeCuda(FakeGpu(**V100)):
        gradients = []
        for model in (build("none"), build("none", precision="float32")):
            x = model.images[:8].float().requires_grad_()
            loss = model.compute_losses(x, model.masks[:8], model.net.eval().compute_kernels())[
                "loss"
            ]
            gradients += torch.autograd.grad(loss, x)
        assert torch.equal(*gradients)


def test_float32_disables_tf32_and_enables_cudnn_benchmark(build):
    with FakeCuda():
        assert build("none", precision="float32").precision.dtype == torch.float32
    assert torch.backends.cudnn.benchmark
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("method", ["contrastive", "soft"])
def test_streamed_data_trains_identically_without_extra_synchronisation(
    build, brains, hearts, method, monkeypatch
):
    data, results = brains if method == "contrastive" else hearts, []
    for resident_fraction in (1, 0):
        monkeypatch.setattr("trainables.data.batches._MAX_RESIDENT_FRACTION", resident_fraction)
        with FakeCuda() as gpu:
            model = build(method, data.train.select_first_patients(16))
            assert model.images.array.is_cuda == bool(resident_fraction)
            gpu.reset_counters()
            losses = model.train_epoch(1)
            assert gpu.waits.total() == 1
            results.append((losses, model.evaluate(data.val.copy_head(16)).rows))
    assert results[0] == results[1]


def test_data_larger_than_gpu_is_streamed_and_excluded_from_memory_estimate(hearts):
    class ResidentUNet(OrthoUNet):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.all = context.train.tensor("images", context.device)

    train, config = hearts.train, OrthoUNet.Config(width=2, batch_size=2)
    copies = {name: np.concatenate([getattr(train, name)] * 100) for name in ("images", "masks")}
    volumes = [replace(v, patient=f"{v.patient} {n}") for n in range(100) for v in train.volumes]
    large = replace(train, **copies, labels=np.tile(train.labels, 100), volumes=tuple(volumes))
    with FakeCuda(FakeGpu(gigabytes=large.images.nbytes / 2**30 / 2)):
        streaming_bytes, resident_bytes = (
            profiling.estimate_gpu_bytes(cls, config, large, hearts.val.copy_head(4))
            - profiling.add_memory_margin(0)
            for cls in (OrthoUNet, ResidentUNet)
        )
    assert streaming_bytes < large.images.nbytes / 2
    assert resident_bytes - streaming_bytes == pytest.approx(large.images.nbytes, rel=0.1)


def test_evaluation_uses_full_batches_and_synchronises_once_per_volume(build, hearts):
    with FakeCuda() as gpu:
        model, val = build("none"), hearts.val.make_private_view()
        evaluation.score_volumes(model, val)
        gpu.reset_counters()
        evaluation.score_volumes(model, val)
        assert gpu.waits.total() == len(val.volumes) + 1
        assert gpu.operations["convolution"] == 19 * -(-len(val) // 8)


def test_scoring_memory_is_independent_of_depth_times_classes(build, hearts):
    classes, val = ("background", *map(str, range(117))), hearts.val
    grids, peaks = val.volumes[0].grids, []

    def make_scan(depth):
        packed = zlib.compress(bytes(depth * int(np.prod(grids.native))))
        volume = replace(val.volumes[0], depth=depth, packed_mask=packed)
        arrays = {
            n: np.repeat(getattr(val, n)[:1], depth, 0) for n in ("images", "masks", "labels")
        }
        return replace(val, **arrays, volumes=(volume,), classes=classes)

    with FakeCuda() as gpu:
        model = build("none", make_scan(8))
        for data in (make_scan(48), make_scan(144)):
            gpu.reset_counters()
            evaluation.score_volumes(model, data)
            view = View(data.images, grids, np.arange(len(data)), np.empty((len(data), 0)))
            predict_view(AcdcReader(size=32), view, Predictor(model.predict), CUDA)
            peaks.append(gpu.current_gpu.peak)
    assert peaks[1] < 1.2 * peaks[0]
