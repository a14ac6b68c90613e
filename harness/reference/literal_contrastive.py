"""The contrastive method, written literally: the tests' oracle and the benchmarks' baseline."""

import copy
import math

import kornia
import torch
import torch.nn.functional as F
from torch import nn

from harness.reference.precision import make_autocast
from trainables.contrastive.networks import PerturbationNetwork


class LiteralEncoder(nn.Sequential):
    pooling = "max"

    def compute_stages(self, x):
        outputs = []
        for layer in self:
            x = layer(x)
            if isinstance(layer, nn.MaxPool2d):
                outputs.append(x)
        return outputs


def build_encoder(channels, width):
    layers = []
    for outputs in (width, 2 * width, 4 * width, 8 * width):
        for inputs in (channels, outputs):
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
        channels = outputs
    return LiteralEncoder(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten())


def perturb_images(x, numbers, config):
    side = x.shape[-1]
    blur, noise, crop_x, crop_y, flip_x, flip_y, turn = numbers.T[:, :, None, None, None]
    sigma = (0.3 + (config.max_sigma - 0.3) * blur).view(-1, 1).expand(-1, 2)
    x = kornia.filters.gaussian_blur2d(
        x, 2 * math.ceil(3 * config.max_sigma) + 1, sigma, "constant"
    )
    x = x + config.max_noise * noise * torch.randn_like(x)
    pixels = torch.arange(side, device=x.device) + 0.5
    distance = torch.maximum(
        (pixels - crop_x * side).abs(), (pixels[:, None] - crop_y * side).abs()
    )
    x = x * torch.sigmoid(config.crop_half_width * side - distance)
    x = (1 - flip_x) * x + flip_x * x.flip(3)
    x = (1 - flip_y) * x + flip_y * x.flip(2)
    return kornia.geometry.rotate(x, 360 * turn.flatten())


def compute_contrastive_loss(u, v, tau):
    similarity = F.normalize(u, dim=1) @ F.normalize(v, dim=1).T / tau
    others = 1 - torch.eye(len(u), device=u.device)
    return (-similarity.diagonal() + (similarity.exp() * others).sum(dim=1).log()).mean()


class LiteralContrastive:
    """Two steps, each with its own passes. `expert` adds autocast, channels-last and fused Adam."""

    def __init__(self, config, channels, device, expert=False):
        self.config, self.device, self.expert = config, device, expert
        n = 8 * config.width
        self.f = build_encoder(channels, config.width)
        self.z = nn.Sequential(nn.Linear(n, n), nn.ReLU(), nn.Linear(n, config.embedding_size))
        self.p = nn.Linear(n, 1)
        self.m = PerturbationNetwork(channels, config.perturbation_width, config.flip_start)
        self.nets = nn.ModuleList([self.f, self.z, self.p]).to(device)
        self.m.to(device)
        if expert:
            self.f.to(memory_format=torch.channels_last)
        fused = expert or None
        self.optimiser = torch.optim.Adam(self.nets.parameters(), config.lr_encoder, fused=fused)
        self.m_optimiser = torch.optim.Adam(
            self.m.parameters(), config.lr_perturbation, fused=fused
        )

    def encode(self, x):
        with make_autocast(self.device, self.expert):
            return self.f(x).float()

    def compute_loss_terms(self, x, x_m, y, labelled):
        original, perturbed = self.encode(x), self.encode(x_m)
        is_labelled = labelled.bool()
        bce = [
            F.binary_cross_entropy_with_logits(self.p(h)[is_labelled, 0], y[is_labelled])
            if is_labelled.any()
            else 0
            for h in (perturbed, original)
        ]
        return compute_contrastive_loss(self.z(perturbed), self.z(original), self.config.tau), *bce

    def step(self, x, y, labelled):
        c = self.config
        statistics = copy.deepcopy(list(self.f.buffers()))
        contrastive, bce_perturbed, _ = self.compute_loss_terms(
            x, perturb_images(x, self.m(x), c), y, labelled
        )
        self.m_optimiser.zero_grad()
        (-c.alpha0 * contrastive + c.alpha1 * bce_perturbed).backward()
        self.m_optimiser.step()
        for buffer, before in zip(self.f.buffers(), statistics, strict=True):
            buffer.copy_(before)

        with torch.no_grad():
            x_m = perturb_images(x, self.m(x), c)
        contrastive, bce_perturbed, bce_original = self.compute_loss_terms(x, x_m, y, labelled)
        loss = c.alpha0 * contrastive + c.alpha1 * bce_perturbed + c.alpha2 * bce_original
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()


class LiteralPair(LiteralContrastive):
    """The variant in which M perturbs both images of a pair."""

    def __init__(self, config, channels, device):
        super().__init__(config, channels, device)
        self.m = PerturbationNetwork(channels, config.perturbation_width, config.flip_start, 2)
        self.m_optimiser = torch.optim.Adam(self.m.parameters(), config.lr_perturbation)

    def compute_pair_terms(self, x, numbers, y, is_labelled):
        views = [
            perturb_images(x, view_parameters, self.config)
            for view_parameters in (numbers[:, :7], numbers[:, 7:])
        ]
        first, second = map(self.encode, views)
        bce = (
            self.compute_labelled_bce(first, y, is_labelled)
            + self.compute_labelled_bce(second, y, is_labelled)
        ) / 2
        return compute_contrastive_loss(self.z(first), self.z(second), self.config.tau), bce

    def compute_labelled_bce(self, features, y, is_labelled):
        return F.binary_cross_entropy_with_logits(self.p(features)[is_labelled, 0], y[is_labelled])

    def step(self, x, y, labelled):
        c, is_labelled = self.config, labelled.bool()
        contrastive, bce = self.compute_pair_terms(x, self.m(x), y, is_labelled)
        self.m_optimiser.zero_grad()
        (-c.alpha0 * contrastive + c.alpha1 * bce).backward()
        self.m_optimiser.step()

        contrastive, bce = self.compute_pair_terms(x, self.m(x).detach(), y, is_labelled)
        loss = (
            c.alpha0 * contrastive
            + c.alpha1 * bce
            + c.alpha2 * self.compute_labelled_bce(self.encode(x), y, is_labelled)
        )
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()
