import copy
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.reference.literal_contrastive import LiteralContrastive, LiteralPair
from spaces.loader import load_space
from trainables.contract import Context
from trainables.contrastive import Contrastive, evaluation
from trainables.contrastive.losses import compute_contrastive_loss
from trainables.contrastive.probes import ProbeFeatures, compute_cross_fitted_scores
from trainables.data.labelling import draw_labelled_slices
from trainables.runtime.runner import Runner, create_model

CPU = torch.device("cpu")


def make_model(brains, **params):
    config = Contrastive.Config(**{"width": 4, "precision": "float32"} | params)
    model = create_model(Contrastive, config, Context(brains.train, CPU, 2, 0))
    return model, (model.images[:24].float(), model.y[:24].float(), model.labelled[:24].float())


@pytest.fixture
def float64(monkeypatch):
    """In float32, rounding flips a ReLU or a maximum here and there, and the gradient jumps."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("alphas", [(0.1, 10, 10), (1, 0, 0), (1, 1, 0), (0.1, 0, 1), (0, 1, 1)])
@pytest.mark.parametrize("has_labels", [1, 0])
def test_step_matches_reference_implementation(brains, alphas, has_labels, float64):
    model, (x, y, labelled) = make_model(brains, **{f"alpha{i}": a for i, a in enumerate(alphas)})
    reference = LiteralContrastive(model.config, 1, CPU)
    if not (has_labels or alphas[0]):
        alphas = None  # the loss has no term, so the reference cannot differentiate it
    pairs = [(model.nets, reference.nets), (model.m, reference.m)]
    for a, b in pairs:
        b.load_state_dict(dict(zip(b.state_dict(), a.state_dict().values(), strict=True)))
    torch.manual_seed(1)
    loss = model.step(x, y, labelled * has_labels)["loss"]
    if alphas is None:
        assert loss == 0
        return
    torch.manual_seed(1)
    torch.testing.assert_close(loss, reference.step(x, y, labelled * has_labels), rtol=1e-7, atol=0)
    for a, b in pairs:
        for parameter, reference_parameter in zip(a.parameters(), b.parameters(), strict=True):
            gradient, expected = (
                torch.zeros_like(p) if p.grad is None else p.grad
                for p in (parameter, reference_parameter)
            )
            assert (gradient - expected).norm() <= 1e-5 * expected.norm() + 1e-9
            # Adam's first step is lr times the gradient's sign, which is noise near 0.
            is_significant = expected.abs() > 1e-2 * expected.abs().max() + 1e-6
            torch.testing.assert_close(
                parameter[is_significant], reference_parameter[is_significant], rtol=0, atol=1e-6
            )
        torch.testing.assert_close(list(a.buffers()), list(b.buffers()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("alphas", [(0.1, 10, 10), (1, 0, 0), (0, 1, 0)])
def test_learned_pair_step_matches_reference_implementation(brains, alphas, float64):
    params = {f"alpha{i}": alpha for i, alpha in enumerate(alphas)}
    model, batch = make_model(brains, perturbation="learned_pair", **params)
    reference = LiteralPair(model.config, 1, CPU)
    pairs, losses = [(model.nets, reference.nets), (model.m, reference.m)], []
    for a, b in pairs:
        b.load_state_dict(dict(zip(b.state_dict(), a.state_dict().values(), strict=True)))
    for step in (lambda: model.step(*batch)["loss"], lambda: reference.step(*batch)):
        torch.manual_seed(1)
        losses.append(step())
    torch.testing.assert_close(*losses, rtol=1e-7, atol=0)
    for a, b in pairs:
        for parameter, reference_parameter in zip(a.parameters(), b.parameters(), strict=True):
            gradient, expected = (
                torch.zeros_like(p) if p.grad is None else p.grad
                for p in (parameter, reference_parameter)
            )
            assert (gradient - expected).norm() <= 1e-5 * expected.norm() + 1e-9


def test_perturbation_step_raises_loss_and_encoder_step_lowers_it(brains):
    def compute_loss(model, x):
        torch.manual_seed(1)
        u, v = (model.nets.z(model.encode(i, True)) for i in (model.t(x, model.draw(x)), x))
        return compute_contrastive_loss(u, v, 0.5).item()

    for frozen_rate, sign in (({"lr_encoder": 1e-30}, 1), ({"lr_perturbation": 0}, -1)):
        rates = {"lr_encoder": 1e-5, "lr_perturbation": 1e-5} | frozen_rate
        model, batch = make_model(brains, alpha0=1, alpha1=0, alpha2=0, max_noise=0, **rates)
        before = compute_loss(model, batch[0])
        model.step(*batch)
        assert sign * (compute_loss(model, batch[0]) - before) > 0


def test_perturbation_step_computes_no_encoder_gradient_or_update(brains):
    model, (x, y, labelled) = make_model(brains)
    before, weight_gradient_flags = copy.deepcopy(model.nets.state_dict()), []
    kernels = {layer.conv.weight.data_ptr() for layer in model.nets.f.layers}

    class GradientRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "convolution_backward" in str(function) and args[2].data_ptr() in kernels:
                weight_gradient_flags.append(args[-1][1])
            return function(*args, **(kwargs or {}))

    with GradientRecorder():
        model.update_m(x, torch.randn(len(x), 64), y, labelled)
    torch.testing.assert_close(model.nets.state_dict(), before, rtol=0, atol=0)
    assert weight_gradient_flags == [False] * 8
    assert all(p.grad is None for p in model.nets.parameters())


@pytest.mark.parametrize("unit", ["slice", "patient"])
def test_labels_are_nested_across_fractions(brains, unit):
    tenth, third, full = (draw_labelled_slices(brains.train, f, unit) for f in (0.1, 0.3, 1))
    assert full.all()
    assert not (tenth & ~third).any()
    assert third.mean() == pytest.approx(0.3, abs=0.04)
    mixed = set(brains.train.patients[third]) & set(brains.train.patients[~third])
    assert bool(mixed) == (unit == "slice")


def test_cross_fitted_scores_exclude_scored_patient_from_fit():
    patients = np.repeat(np.arange(12), 5)
    scores = compute_cross_fitted_scores(np.eye(12)[patients], patients % 2, patients, alpha=1)
    assert np.mean((scores > 0) == patients % 2) <= 0.5  # with a leak it would be 1
    halves = np.array([0, 0, 1, 1])
    assert compute_cross_fitted_scores(np.eye(4), halves, halves, alpha=1) is None


def test_steady_probe_ignores_running_statistics(brains):
    def compute_rows(probe, shift):
        context = Context(brains.train.copy_head(96), CPU, 1, 0)
        model = create_model(Contrastive, Contrastive.Config(width=2, probe=probe), context)
        model.nets.f.layers[0].norm.running_mean += shift
        return model.evaluate(brains.val).rows

    assert compute_rows("steady", 0) == compute_rows("steady", 0.5)
    assert compute_rows("plain", 0) != compute_rows("plain", 0.5)


def test_steady_probe_averages_three_stages_over_horizontal_flip(brains):
    model = create_model(Contrastive, Contrastive.Config(width=2), Context(brains.train, CPU, 1, 0))
    f, x = model.nets.f.eval(), torch.randn(3, 1, 32, 32)

    def compute_reference(x):
        outputs = []
        for layer in f.layers:
            x = torch.relu(layer.norm(layer.conv(x)))
            x = torch.max_pool2d(x, 2) if layer.pool else x
            outputs.append(x.flatten(2))
        means = [outputs[n].sum(dim=2) / outputs[n].shape[2] for n in (3, 5, 7)]
        return torch.cat([*means, *(outputs[n].max(dim=2).values for n in (3, 5, 7))], dim=1)

    with torch.no_grad():
        expected = (compute_reference(x) + compute_reference(x.flip(3))) / 2
        torch.testing.assert_close(ProbeFeatures(f, "steady")(x), expected)


@pytest.mark.parametrize("variant", load_space("strategies").space.variants, ids=lambda v: v.name)
def test_every_variant_trains_and_reports(brains, variant, device):
    config = Contrastive.Config(**variant.params | {"labelled_fraction": 0.3, "width": 4})
    runner = Runner(
        Contrastive, config, Context(brains.train.copy_head(64), device, 1, 0, brains.val)
    )
    runner.run_epoch()
    names = {"auc", "auc_heldout_probe", "auc_untrained", "mask_error", "embedding_spread"}
    assert {f"val/{name}" for name in names} <= runner.curve[0].keys()
    assert all(map(math.isfinite, runner.curve[0].values()))
    assert ("pictures/perturbations.png" in runner.files) == (config.perturbation != "none")


@pytest.mark.slow
def test_supervised_encoder_beats_untrained_encoder(brains, device):
    config = Contrastive.Config(width=8, lr_encoder=2e-3, labelled_fraction=1, lr_schedule="cosine")
    runner = Runner(Contrastive, config, Context(brains.train, device, 8, 0, brains.val))
    while not runner.is_complete:
        runner.run_epoch()
    assert 1 - runner.curve[-1]["val/auc"] < (1 - runner.curve[-1]["val/auc_untrained"]) / 3
    assert len({epoch["val/auc_untrained"] for epoch in runner.curve}) == 1


def test_untrained_auc_is_cached_only_for_equal_inputs(brains, monkeypatch):
    def compute_untrained_auc(seed=0, edited=None, **params):
        data = {"train": brains.train.copy_head(64), "val": brains.val.copy_head(64)}
        if edited:
            data[edited].tensor("images", CPU)[::2] = 0
        config = Contrastive.Config(width=2, **{"probe": "plain"} | params)
        model = create_model(Contrastive, config, Context(data["train"], CPU, 1, seed))
        return model.evaluate(data["val"]).metrics["auc_untrained"]

    def compute_uncached_auc(change):
        monkeypatch.setattr(evaluation, "_untrained_aucs", {})
        return compute_untrained_auc(**change)

    changes = [{}, {"tau": 1}, {"seed": 1}, {"pooling": "mean"}, {"labelled_fraction": 1}]
    changes += [{"edited": "train"}, {"edited": "val"}, {"probe": "steady"}]
    expected = list(map(compute_uncached_auc, changes))
    monkeypatch.setattr(evaluation, "_untrained_aucs", {})
    assert [compute_untrained_auc(**change) for change in changes] == expected
    assert len(set(expected)) == len(evaluation._untrained_aucs) == 7


def test_diverged_encoder_stops_trial_after_first_epoch(brains):
    context = Context(brains.train.copy_head(32), CPU, 5, 0, brains.val)
    config = Contrastive.Config(width=2, probe="plain")
    runner = Runner(Contrastive, config, context, ["val/auc"])
    runner.model.nets.f.layers[0].norm.running_mean.fill_(math.nan)  # unused in training
    runner.run_epoch()
    assert runner.divergence == "val/loss is nan"
