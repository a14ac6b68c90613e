"""A logistic regression on a slice's maximum and mean intensity."""

from dataclasses import dataclass

import torch

from trainables.contract import Evaluation


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 1)

    def forward(self, images):
        pixels = images.float().flatten(1)
        return self.linear(torch.stack([pixels.amax(1), pixels.mean(1)], 1))[:, 0]


class Classifier:
    @dataclass(frozen=True)
    class Config:
        lr: float = 0.1

    def __init__(self, config, context):
        self.train, self.net = context.train, Network()
        self.optimiser = torch.optim.SGD(self.net.parameters(), config.lr, momentum=0.9)

    def compute_losses(self, data):
        logits = self.net(data.tensor("images", "cpu"))
        labels = data.tensor("labels", "cpu").float()
        return torch.binary_cross_entropy_with_logits(logits, labels, reduction=0)

    def train_epoch(self, epoch):
        self.optimiser.zero_grad()
        loss = self.compute_losses(self.train).mean()
        loss.backward()
        self.optimiser.step()
        return {"loss": loss.item()}

    @torch.no_grad()
    def evaluate(self, data):
        losses, patients = self.compute_losses(data).numpy(), data.patients
        rows = [
            {"patient": patient, "error": float(losses[patients == patient].mean())}
            for patient in sorted(set(patients.tolist()))
        ]
        return Evaluation({"error": sum(row["error"] for row in rows) / len(rows)}, rows=rows)

    def predict(self, images):
        return self.net(images)

    def predictor(self):
        return self.net

    def state_dict(self):
        return {"net": self.net.state_dict(), "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, state):
        self.net.load_state_dict(state["net"])
        if "optimiser" in state:
            self.optimiser.load_state_dict(state["optimiser"])
