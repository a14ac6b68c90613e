"""Trains a MONAI 3D UNet on cases that each have an image, a mask and a patient."""

import torch
from unet3d_steps import build_network, fit_epoch, load_case, score_cases


def train(training, validation, lr=0.005, channels=(8, 16, 32), epochs=20, seed=0, device="cpu"):
    torch.manual_seed(seed)
    volumes = [load_case(case, device) for case in training]
    net = build_network(channels).to(device)
    optimiser = torch.optim.Adam(net.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        fit_epoch(net, optimiser, volumes)
        schedule.step()
        scores, rows = score_cases(net, validation, device)
        print(scores | {"train/lr": schedule.get_last_lr()[0]}, rows)
