"""The UNet method, written literally: the tests' oracle and the benchmarks' baseline."""

import torch
import torch.nn.functional as F
from torch import nn

from harness.reference.precision import make_autocast


def compute_soft_penalty(kernel):
    w = kernel.flatten(1)
    gram = w @ w.T if w.shape[0] <= w.shape[1] else w.T @ w
    return torch.linalg.matrix_norm(gram - torch.eye(len(gram), device=w.device))


def compute_conv_penalty(kernel):
    if kernel.shape[0] > kernel.shape[1]:
        kernel = kernel.transpose(0, 1)
    overlaps = F.conv2d(kernel, kernel, padding=2)
    identity = torch.zeros_like(overlaps)
    identity[:, :, 2, 2] = torch.eye(len(kernel), device=kernel.device)
    return torch.linalg.vector_norm(overlaps - identity)


def compute_segmentation_loss(logits, masks):
    classes = logits.shape[1]
    p, truth = logits.softmax(dim=1), F.one_hot(masks.long(), classes).permute(0, 3, 1, 2)
    dice = (2 * (p * truth).sum(dim=(0, 2, 3)) + 1) / ((p + truth).sum(dim=(0, 2, 3)) + 1)
    return 0.8 * F.cross_entropy(logits, masks.long()) + 0.2 * (1 - dice[1:].mean())


class StiefelAdam:
    """Adam for one matrix with orthonormal columns, with a QR retraction."""

    def __init__(self, x, lr):
        self.x, self.lr, self.mean, self.square, self.steps = x, lr, 0, 0, 0

    def project_to_tangent_space(self, u):
        return u - self.x @ (self.x.T @ u + u.T @ self.x) / 2

    def step(self, gradient):
        gradient, self.steps = self.project_to_tangent_space(gradient), self.steps + 1
        self.mean = 0.9 * self.mean + 0.1 * gradient
        self.square = 0.999 * self.square + 0.001 * gradient.square().sum()
        mean, square = self.mean / (1 - 0.9**self.steps), self.square / (1 - 0.999**self.steps)
        q, r = torch.linalg.qr(self.x - self.lr * mean / (square.sqrt() + 1e-8))
        self.x = q * r.diagonal().sign()
        self.mean = self.project_to_tangent_space(self.mean)


def build_block(inputs, outputs):
    layers = []
    for channels in (inputs, outputs):
        conv = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class Net(nn.Module):
    def __init__(self, channels, classes, w):
        super().__init__()
        self.down = nn.ModuleList(
            map(build_block, [channels, w, 2 * w, 4 * w, 8 * w], [w, 2 * w, 4 * w, 8 * w, 16 * w])
        )
        self.decode = nn.ModuleList(build_block(2 * n, n) for n in (8 * w, 4 * w, 2 * w, w))
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (8 * w, 4 * w, 2 * w, w)
        )
        self.head = nn.Conv2d(w, classes, 1)

    def convolutions(self):
        return [m for m in self.modules() if isinstance(m, nn.Conv2d) and m.kernel_size == (3, 3)]

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, decode in zip(self.up, self.decode, strict=True):
            x = decode(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


class LiteralUNet:
    """`expert` adds autocast, channels-last and fused Adam."""

    def __init__(self, config, channels, classes, device, expert=False):
        self.config, self.device, self.expert = config, device, expert
        self.net = Net(channels, classes, config.width).to(device)
        if expert:
            self.net.to(memory_format=torch.channels_last)
        self.optimiser = torch.optim.Adam(self.net.parameters(), config.lr, fused=expert or None)

    def compute_logits(self, x):
        with make_autocast(self.device, self.expert):
            return self.net(x).float()

    def step(self, x, masks):
        penalty = (
            compute_conv_penalty if self.config.orthogonality == "conv" else compute_soft_penalty
        )
        orth = torch.stack([penalty(conv.weight) for conv in self.net.convolutions()]).mean()
        loss = (
            compute_segmentation_loss(self.compute_logits(x), masks)
            + self.config.ortho_lambda * orth
        )
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()
