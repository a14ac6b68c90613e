"""Evaluates a UNet on whole volumes, with and without adversarial attacks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from statistics import fmean
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trainables.contract import Evaluation
from trainables.data.slices import IGNORED, Slices, Volume
from trainables.inference import overlap
from trainables.inference.components import filter_largest_components
from trainables.inference.native_labels import to_native_labels
from trainables.ortho_unet.attacks import run_fgsm, run_pgd
from trainables.ortho_unet.config import UNetConfig
from trainables.ortho_unet.network import UNet
from trainables.rendering import draw_outlines, select_evenly, tile_images

Attack = Callable[..., Tensor]  # called with `loss`, `x` and `limits`


class Model(Protocol):
    """The parts of the UNet trainable that scoring uses."""

    config: UNetConfig
    device: torch.device
    net: UNet

    def largest_components(self) -> list[int]: ...

    def compute_logits(self, x: Tensor, kernels: Sequence[Tensor]) -> Tensor: ...

    def compute_losses(
        self, x: Tensor, masks: Tensor, kernels: Sequence[Tensor]
    ) -> dict[str, Tensor]: ...


@torch.no_grad()
def score_volumes(model: Model, data: Slices, attack: Attack | None = None) -> Evaluation:
    """Return Dice and mIoU on each scan's native grid, with a row for each scan.

    Dice is averaged over classes and scans. mIoU comes from the counts of the whole split.
    `attack`, if any, is applied to the images first.
    """
    cleaned_classes, class_count = model.largest_components(), len(data.classes)
    try:
        counts = [
            overlap.compute_confusion_matrix(
                volume.mask(), filter_largest_components(labels, cleaned_classes), class_count
            )
            for volume, labels in _iter_predictions(model, data, attack)
        ]
    except FloatingPointError:
        return Evaluation({"loss": float("nan")})  # a NaN loss stops the trial
    return _summarize_confusion(data, np.array(counts))


@torch.no_grad()
def choose_largest_components(model: Model, data: Slices) -> tuple[list[int], Evaluation]:
    """Return the classes whose mean Dice rises if only their largest component is kept.

    Also return what `score_volumes` gives with those classes cleaned, or an empty evaluation if
    there are none.
    """
    class_count = len(data.classes)
    foreground, raw_counts, cleaned_counts = range(1, class_count), [], []
    try:
        for volume, labels in _iter_predictions(model, data, None):
            truth = volume.mask()
            raw_counts.append(overlap.compute_confusion_matrix(truth, labels, class_count))
            cleaned_counts.append(
                overlap.compute_confusion_matrix(
                    truth, filter_largest_components(labels, foreground), class_count
                )
            )
    except FloatingPointError:  # `score_volumes` reports it
        return [], Evaluation()
    gains = np.sum([*map(overlap.compute_dice, cleaned_counts)], 0) - np.sum(
        [*map(overlap.compute_dice, raw_counts)], 0
    )
    cleaned_classes = [label for label in foreground if gains[label] > 1e-9]
    if not cleaned_classes:
        return [], Evaluation()
    # Cleaning a class moves pixels from its column to the background's, and changes no other.
    counts = np.array(raw_counts)  # (scans, true class, predicted class)
    removed = (counts - np.array(cleaned_counts))[:, :, cleaned_classes]
    counts[:, :, cleaned_classes] -= removed
    counts[:, :, 0] += removed.sum(axis=2)
    return cleaned_classes, _summarize_confusion(data, counts)


def _summarize_confusion(data: Slices, counts: np.ndarray) -> Evaluation:
    """Return the metrics and the rows for `counts`, a confusion matrix for each scan."""
    scores = [overlap.build_scan_row(matrix, data.classes) for matrix in counts]
    dice_names = [name for name in scores[0] if name.startswith("dice")]
    metrics = {name: fmean(row[name] for row in scores) for name in dice_names}
    metrics["miou"] = overlap.compute_mean_iou(
        *overlap.count_intersections_and_unions(counts.sum(axis=0))
    )
    rows = [
        {"patient": volume.patient, "scan": volume.name, **row}
        for volume, row in zip(data.volumes, scores, strict=True)
    ]
    return Evaluation(metrics, rows)


def _iter_predictions(
    model: Model, data: Slices, attack: Attack | None
) -> Iterator[tuple[Volume, np.ndarray]]:
    """Yield each volume's labels. Raise FloatingPointError at the end if a logit was not finite."""
    kernels = [kernel.detach() for kernel in model.net.compute_kernels()]
    batches = (
        _iter_attacked_batches(model, data, kernels, attack)
        if attack
        else _iter_batches(model, data)
    )
    is_finite = torch.ones((), dtype=torch.bool, device=model.device)

    def compute_checked_logits(x: Tensor) -> Tensor:
        result = model.compute_logits(x, kernels)
        is_finite.logical_and_(result.sum().isfinite())
        return result

    planes = chain.from_iterable(map(compute_checked_logits, batches))
    for volume in data.volumes:
        yield volume, to_native_labels(islice(planes, volume.depth), volume.grids)
    if not is_finite:
        raise FloatingPointError


def _iter_batches(model: Model, data: Slices) -> Iterator[Tensor]:
    """Yield full batches of images, which may span consecutive volumes."""
    return (
        x.float() for x in data.batches("images", model.device).iter_chunks(model.config.batch_size)
    )


def _iter_attacked_batches(
    model: Model, data: Slices, kernels: Sequence[Tensor], attack: Attack
) -> Iterator[Tensor]:
    """Yield batches of attacked images, each from one volume and within its value range."""
    images, masks = data.batches("images", model.device), data.batches("masks", model.device)
    batch_size = model.config.batch_size

    def compute_loss(truth: Tensor, x: Tensor) -> Tensor:
        return model.compute_losses(x, truth, kernels)["loss"]

    for _, span in data.by_volume():
        volume = images[span].float()
        limits = torch.stack(volume.aminmax()).tolist()
        for x, truth in zip(volume.split(batch_size), masks[span].split(batch_size), strict=True):
            yield attack(loss=partial(compute_loss, truth), x=x, limits=limits)


def evaluate_robustness(model: Model, data: Slices) -> Evaluation:
    """Return Dice, or mIoU if there is no background, under each attack at each epsilon."""
    config, metric = model.config, "dice" if data.has_background else "miou"
    level_count = config.attack_levels if config.attack_epsilon else 0
    metrics, rows = {}, []
    for level in reversed(range(level_count)):
        epsilon = config.attack_epsilon / 2**level
        for attack_name, attack in (
            ("fgsm", run_fgsm),
            ("pgd", partial(run_pgd, steps=config.attack_steps)),
        ):
            value = score_volumes(model, data, partial(attack, epsilon=epsilon)).metrics.get(
                metric, np.nan
            )
            metrics[f"{metric}_{attack_name}_{epsilon:g}"] = value
            rows.append(
                {"attack": attack_name, "epsilon": epsilon, "metric": metric, "score": value}
            )
    return Evaluation(metrics, tables={"robustness": rows})


@torch.no_grad()
def render_overlays(model: Model, data: Slices) -> dict[str, np.ndarray]:
    """Return an image of slices with the true outlines, each above the predicted outlines."""
    indices = torch.from_numpy(select_evenly(np.flatnonzero(data.labels), 7))
    if not len(indices):
        return {}
    x = data.batches("images", model.device)[indices].float()
    predicted = model.compute_logits(x, model.net.compute_kernels()).argmax(dim=1).cpu().numpy()
    greys = x.mean(dim=1).cpu().numpy()
    truth = data.batches("masks", model.device)[indices].cpu().numpy()
    windows = [tuple(np.percentile(grey, (1, 99))) for grey in greys]
    masks = np.where(truth == IGNORED, 0, truth), predicted
    return {
        "overlays": tile_images([list(map(draw_outlines, greys, row, windows)) for row in masks])
    }
