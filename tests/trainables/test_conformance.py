import copy
import time

import pytest
import torch

from harness.toy import Toy
from trainables.conformance import check_trainable
from trainables.contrastive import Contrastive
from trainables.errors import InputError
from trainables.ortho_unet import OrthoUNet
from trainables.runtime.capabilities import has_exact_resume


class AveragedUNet(OrthoUNet):
    """Scores a running average of its weights, which is missing from its state."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.average = copy.deepcopy(self.net)

    def train_epoch(self, epoch):
        losses = super().train_epoch(epoch)
        for old, new in zip(self.average.parameters(), self.net.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)
        return losses

    def evaluate(self, data):
        trained, self.net = self.net, self.average
        scores = super().evaluate(data)
        self.net = trained
        return scores


class Centring(Toy):
    """Subtracts the mean of the training images from its input in `predict`."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.mean = context.train.tensor("images", context.device).float().mean()

    def predict(self, images):
        return (images - self.mean).mean(dim=(1, 2, 3))


@pytest.mark.parametrize("unit", ["slice", "patient"])
def test_contrastive_conforms(brains, unit):
    config = Contrastive.Config(width=4, lr_schedule="cosine", labelled_unit=unit)
    check_trainable(
        Contrastive, config, brains.train.copy_head(48), brains.val.copy_head(48), ["val/auc"]
    )


@pytest.mark.parametrize("method", ["soft", "conv", "cayley", "stiefel"])
def test_unet_conforms(hearts, method):
    config, data = OrthoUNet.Config(method, 0.1, width=4), hearts.train.copy_head(16)
    check_trainable(OrthoUNet, config, data, hearts.val.copy_head(6), ["val/dice"])


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"load_state_dict": lambda self, state: None}, "after a resume"),
        ({"evaluate": lambda self, data: {"score": time.time()}}, "with the same seed"),
        ({"state_dict": lambda self: {"total": Toy.Config()}}, "weights_only"),
        ({"train_epoch": lambda self, epoch: 0.3}, "train_epoch must return numbers by name"),
        ({"evaluate": lambda self, data: {"auc": 1}}, "val/score is not among .* val/auc"),
        ({"finsh": lambda self, data: {}}, r"Broken\.finsh is never used .* Did you mean finish\?"),
    ],
)
def test_check_trainable_names_contract_violation(methods, message):
    with pytest.raises(InputError, match=message):
        check_trainable(type("Broken", (Toy,), methods), Toy.Config(), objectives=["val/score"])


def test_subclass_with_unsaved_average_is_not_resumable(hearts):
    arguments = (
        OrthoUNet.Config(width=2),
        hearts.train.copy_head(8),
        hearts.val.copy_head(4),
        ["val/dice"],
    )
    assert not has_exact_resume(AveragedUNet)
    with pytest.raises(InputError, match=r"after a resume\. The state must hold all"):
        check_trainable(AveragedUNet, *arguments)


def test_in_place_normalisation_passes_and_leaves_data_unchanged(hearts):
    class Halving(Toy):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.images = context.train.tensor("images", context.device).div_(2)

        def evaluate(self, data):
            return {"score": self.images.max()}

    train = hearts.train.copy_head(4)
    before = train.images.copy()
    check_trainable(Halving, Toy.Config(), train, train, ["val/score"])
    assert (train.images == before).all()


def test_training_statistic_used_in_prediction_must_be_saved(hearts):
    class Saving(Centring):
        def state_dict(self):
            return {"total": self.total, "mean": self.mean}

        def load_state_dict(self, state):
            self.total, self.mean = state["total"], torch.as_tensor(state["mean"])

    data = hearts.train.copy_head(4)
    with pytest.raises(InputError, match=r"predictions of Centring depend on context\.train"):
        check_trainable(Centring, Toy.Config(), data, data)
    check_trainable(Saving, Toy.Config(), data, data)
