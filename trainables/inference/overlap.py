"""Dice and IoU, from counts of pixels."""

from collections.abc import Sequence

import numpy as np

from trainables.data.slices import IGNORED


def compute_confusion_matrix(
    truth: np.ndarray, predicted: np.ndarray, class_count: int
) -> np.ndarray:
    """Count pixels in a confusion matrix, with `truth` as rows and `predicted` as columns."""
    pairs = truth.astype(np.int32).ravel() * class_count + predicted.ravel()
    return np.bincount(pairs, minlength=(IGNORED + 1) * class_count).reshape(-1, class_count)[
        :class_count
    ]


def compute_dice(counts: np.ndarray) -> np.ndarray:
    """Return the Dice of each class. A class that is neither present nor predicted scores 1."""
    sizes = counts.sum(axis=0) + counts.sum(axis=1)
    return np.where(sizes > 0, 2 * counts.diagonal() / np.maximum(sizes, 1), 1.0)


def count_intersections_and_unions(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the size of each class's intersection and union, from a confusion matrix."""
    return counts.diagonal(), counts.sum(axis=0) + counts.sum(axis=1) - counts.diagonal()


def compute_mean_iou(intersections: np.ndarray, unions: np.ndarray) -> float:
    """Return the mean IoU over the classes that are present or predicted."""
    return float(np.mean(intersections[unions > 0] / unions[unions > 0]))


def build_scan_row(counts: np.ndarray, classes: Sequence[str]) -> dict[str, float]:
    """Return each class's intersection and union, and its Dice if class 0 is the background."""
    row = {}
    if classes[0] == "background":
        scores = dict(zip(classes[1:], compute_dice(counts)[1:].tolist(), strict=True))
        row = build_class_metrics("dice", scores)
    for name, i, u in zip(classes, *count_intersections_and_unions(counts), strict=True):
        row |= {f"intersection_{name}": int(i), f"union_{name}": int(u)}
    return row


def build_class_metrics(metric: str, by_class: dict[str, float]) -> dict[str, float]:
    """Return the mean of `by_class` under `metric`, and each value under METRIC_CLASS."""
    mean = sum(by_class.values()) / len(by_class)
    return {metric: mean} | {f"{metric}_{name}": value for name, value in by_class.items()}
