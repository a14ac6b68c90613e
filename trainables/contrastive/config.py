"""The parameters of the contrastive method. Defaults are the published ones where there are any."""

from dataclasses import dataclass
from typing import Literal

from trainables import bounds
from trainables.contrastive.perturbation import MIN_SIGMA
from trainables.errors import InputError


@dataclass(frozen=True)
class ContrastiveConfig:
    alpha0: float = 0.1  # contrastive loss
    alpha1: float = 10.0  # BCE on the perturbed image
    alpha2: float = 10.0  # BCE on the original image
    tau: float = 0.5
    lr_encoder: float = 1e-4
    lr_schedule: Literal["constant", "cosine"] = "constant"  # of the encoder, by epoch
    lr_perturbation: float = 1e-3
    batch_size: int = 32
    labelled_fraction: float = 0.3
    labelled_unit: Literal["slice", "patient"] = "slice"
    perturbation: Literal["learned", "learned_pair", "random", "simclr", "none"] = "learned"
    width: int = 64
    pooling: Literal["max", "mean"] = "max"
    embedding_size: int = 64
    perturbation_width: int = 8
    max_sigma: float = 2.0
    max_noise: float = 0.1
    crop_half_width: float = 0.25
    flip_start: float = 0.02  # M's initial flip weights; 0.5 would blend four mirror images
    probe: Literal["steady", "plain"] = "steady"  # the linear probe that scores f; see probes.py
    precision: Literal["auto", "float32"] = "auto"

    def __post_init__(self) -> None:
        bounds.require_minimum(
            self, 0, "alpha0", "alpha1", "alpha2", "max_noise", "lr_perturbation"
        )
        bounds.require_minimum(self, 1, "width", "embedding_size", "perturbation_width")
        bounds.require_minimum(self, 2, "batch_size")
        bounds.require_minimum(self, MIN_SIGMA, "max_sigma")
        bounds.require_positive(self, "tau", "lr_encoder", "crop_half_width")
        bounds.require_positive(self, "labelled_fraction", maximum=1)
        bounds.require_positive(self, "flip_start", maximum=0.5)
        if not (self.alpha0 or self.alpha1 or self.alpha2):
            raise InputError("alpha0, alpha1 and alpha2 are all 0, which leaves nothing to learn.")
