"""A MONAI 3D UNet for small scans, such as the Decathlon's hippocampus, and how it is run."""

import nibabel as nib
import torch
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.transforms import DivisiblePad, NormalizeIntensity

CLASSES = 3


def build_network(channels):
    return UNet(3, 1, CLASSES, channels, strides=[2] * (len(channels) - 1), num_res_units=2)


def load_case(case, device):
    """Return a case's image and mask, each (1, 1, x, y, z), padded for the network's strides."""
    image, mask = (
        torch.tensor(nib.load(path).get_fdata(), dtype=torch.float32)[None]
        for path in (case.image, case.mask)
    )
    pad = DivisiblePad(8)
    return [
        pad(volume).as_tensor()[None].to(device) for volume in (NormalizeIntensity()(image), mask)
    ]


def fit_epoch(net, optimiser, volumes):
    net.train()
    for index in torch.randperm(len(volumes)).tolist():
        image, mask = volumes[index]
        brighter = image * torch.empty(()).uniform_(0.8, 1.2).item()
        loss = DiceCELoss(to_onehot_y=True, softmax=True)(net(brighter), mask)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


@torch.no_grad()
def score_cases(net, cases, device):
    """Return the mean Dice, and a row for each case."""
    rows = []
    for case in cases:
        image, mask = load_case(case, device)
        labels = net.eval()(image).argmax(dim=1, keepdim=True)
        class_dice = compute_dice(one_hot(labels, CLASSES), one_hot(mask, CLASSES), False, False)
        rows.append({"patient": case.patient, "dice": class_dice.mean().item()})
    return {"val/dice": sum(row["dice"] for row in rows) / len(rows)}, rows
