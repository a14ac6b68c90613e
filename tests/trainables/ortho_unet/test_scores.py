import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, jaccard_score

from trainables.inference import overlap
from trainables.ortho_unet import OrthoUNet
from trainables.ortho_unet.attacks import run_fgsm, run_pgd
from trainables.ortho_unet.augmentation import augment_batch
from trainables.ortho_unet.losses import compute_segmentation_losses


def test_dice_and_miou_match_known_values():
    truth, predicted = np.array([0, 0, 1, 1, 1, 2, 255]), np.array([0, 1, 1, 1, 0, 0, 2])
    counts = overlap.compute_confusion_matrix(truth, predicted, 4)
    assert overlap.compute_dice(counts).tolist() == pytest.approx([2 / 5, 4 / 6, 0, 1])
    assert (
        overlap.compute_mean_iou(*overlap.count_intersections_and_unions(counts))
        == (1 / 4 + 2 / 4 + 0) / 3
    )


@pytest.mark.parametrize("classes", [2, 4, 19])
def test_dice_and_miou_match_scikit_learn(classes):
    rng = np.random.default_rng(classes)
    truth, predicted = rng.integers(0, classes, (2, 3, 20, 30), np.uint8)
    truth[:, :3] = 255
    counts, is_annotated = overlap.compute_confusion_matrix(truth, predicted, classes), truth != 255
    pair = truth[is_annotated], predicted[is_annotated]
    np.testing.assert_allclose(overlap.compute_dice(counts), f1_score(*pair, average=None))
    miou = overlap.compute_mean_iou(*overlap.count_intersections_and_unions(counts))
    assert miou == pytest.approx(jaccard_score(*pair, average="macro"))


def test_losses_exclude_ignored_pixels():
    torch.manual_seed(0)
    logits, masks = torch.randn(2, 5, 8, 8, requires_grad=True), torch.randint(5, (2, 8, 8)).byte()
    masks[:, :2] = 255
    entropy, dice = compute_segmentation_losses(logits, masks, 0)
    torch.testing.assert_close(entropy, F.cross_entropy(logits, masks.long(), ignore_index=255))
    assert not torch.autograd.grad(entropy + dice, logits)[0][:, :, :2].any()
    assert compute_segmentation_losses(logits, torch.full_like(masks, 255), 0) == (0, 0)


def test_augmentation_moves_image_and_mask_together():
    torch.manual_seed(0)
    masks = torch.zeros(8, 64, 128, dtype=torch.uint8)
    masks[:, 20:40, 50:70] = 1
    x, moved = augment_batch(
        masks[:, None].float(), masks, OrthoUNet.Config(max_contrast=0, max_zoom=0)
    )
    assert set(moved.unique().tolist()) == {0, 1, 255}
    assert not torch.equal(moved == 1, masks == 1)
    assert ((x[:, 0] > 0.5) != (moved == 1)).sum() < 8 * 10
    assert ((moved == 1).sum(dim=(1, 2)) - 400).abs().max() < 12


@pytest.mark.parametrize(
    "attack", [run_fgsm, lambda *args: run_pgd(*args, steps=10)], ids=["fgsm", "pgd"]
)
def test_attacks_reach_but_never_pass_their_bound(attack):
    torch.manual_seed(0)
    x, direction = 10 * torch.rand(2, 1, 8, 8) - 3, torch.randn(2, 1, 8, 8)
    attacked = attack(lambda x: (x * direction).sum(), x, 0.05, (-3.0, 7.0))
    torch.testing.assert_close(attacked, (x + 0.5 * direction.sign()).clamp(-3, 7))
