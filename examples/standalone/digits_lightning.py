"""A small network for scikit-learn's handwritten digits, in Lightning."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Digits(lightning.LightningModule):
    def __init__(self, lr, width):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log_dict({"train_loss": loss, "train_lr": self.lr_schedulers().get_last_lr()[0]})
        return loss

    def validation_step(self, batch):
        self.log("val_accuracy", (self.net(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimiser = torch.optim.Adam(self.parameters(), self.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]


def train(lr: float = 0.01, width: int = 64, epochs=6, seed=0, device="cpu"):
    torch.manual_seed(seed)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = TensorDataset(images.float() / 16, labels)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator=torch.device(device).type,
        devices=1,
        logger=False,
        enable_checkpointing=False,
    )
    training = DataLoader(TensorDataset(*digits[:1400]), 100, shuffle=True)
    trainer.fit(Digits(lr, width), training, DataLoader(TensorDataset(*digits[1400:]), 400))
    print({name: value.item() for name, value in trainer.callback_metrics.items()})


if __name__ == "__main__":
    train()
