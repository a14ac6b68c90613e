from dataclasses import dataclass

import torch
from sklearn.metrics import roc_auc_score
from torch import nn


class TumourMLP:
    @dataclass(frozen=True)
    class Config:
        lr: float = 1e-3
        hidden: int = 32

    def __init__(self, config, context):
        self.device = context.device
        self.x = context.train.tensor("images", self.device).flatten(1)
        self.y = context.train.tensor("labels", self.device).float()
        layers = nn.Linear(self.x.shape[1], config.hidden), nn.ReLU(), nn.Linear(config.hidden, 1)
        self.net = nn.Sequential(*layers, nn.Flatten(0)).to(self.device)
        self.optimiser = torch.optim.Adam(self.net.parameters(), config.lr)

    def train_epoch(self, epoch):
        for batch in torch.randperm(len(self.x)).split(32):
            loss = nn.BCEWithLogitsLoss()(self.net(self.x[batch].float()), self.y[batch])
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
        return {"loss": loss.item()}

    def evaluate(self, data):
        scores = self.net(data.tensor("images", self.device).flatten(1).float())
        return {"auc": roc_auc_score(data.labels, scores.detach().cpu())}

    def state_dict(self):
        return {"net": self.net.state_dict(), "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, state):
        self.net.load_state_dict(state["net"])
        self.optimiser.load_state_dict(state["optimiser"])
