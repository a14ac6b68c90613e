"""Noisy gradient descent on a parabola. It draws from all three global random generators."""

import random

import numpy as np
import torch


def train(context, lr: float = 0.1):
    net = torch.nn.Linear(1, 1, bias=False)
    optimiser = torch.optim.SGD(net.parameters(), lr, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.5)
    for _ in context.resume(net=net, optimiser=optimiser, schedule=schedule):
        noise = torch.rand(()) + np.random.rand() + random.random()
        optimiser.zero_grad()
        (net.weight - 2 - 0.1 * noise).square().sum().backward()
        optimiser.step()
        schedule.step()
        context.report({"val/error": abs(net.weight.item() - 2)})


def evaluate(context, data):
    return {"val/error": abs(context.state["net"]["weight"].item() - 2)}
