"""A small network for scikit-learn's handwritten digits, in plain PyTorch."""

import torch
from sklearn.datasets import load_digits
from torch import nn


def train(
    context,
    lr: float = 0.05,
    widths: tuple[int, ...] = (64,),
    optimiser: str = "sgd",
    momentum: float = 0.9,
    epochs: int = 6,
    seed: int = 0,
    device: str = "cpu",
):
    torch.manual_seed(seed)
    images, labels = (torch.tensor(a, device=device) for a in load_digits(return_X_y=True))
    images = images.float() / 16
    layers = []
    for inputs, outputs in zip((64, *widths), widths, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(0.1)]
    net = nn.Sequential(*layers, nn.Linear(widths[-1], 10)).to(device)
    if optimiser == "sgd":
        descent = torch.optim.SGD(net.parameters(), lr, momentum)
    else:
        descent = torch.optim.Adam(net.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(descent, epochs)

    for _ in context.resume(net=net, descent=descent, schedule=schedule):
        net.train()
        for batch in torch.randperm(1400).split(100):
            loss = nn.functional.cross_entropy(net(images[batch]), labels[batch])
            descent.zero_grad()
            loss.backward()
            descent.step()
        schedule.step()
        with torch.no_grad():
            right = net.eval()(images[1400:]).argmax(dim=1) == labels[1400:]
        scores = {"val/accuracy": right.float().mean().item(), "train/loss": loss.item()}
        context.report(scores | {"train/lr": schedule.get_last_lr()[0]})
