"""The parameters of the UNet."""

from dataclasses import dataclass
from typing import Literal

from trainables import bounds
from trainables.contract import Pretrained
from trainables.errors import SettingError


@dataclass(frozen=True)
class UNetConfig:
    orthogonality: Literal["none", "soft", "conv", "cayley", "stiefel"] = "soft"
    ortho_lambda: float = 0.0  # the weight of the `soft` or `conv` penalty
    lr: float = 2e-3  # the peak learning rate
    warmup: float = 0.15  # the fraction of steps with a rising learning rate; then cosine decay
    width: int = 64
    batch_size: int = 8
    dice_weight: float = 0.2  # cross-entropy has the weight 1 - dice_weight
    max_rotation: float = 30.0  # degrees
    max_zoom: float = 0.2
    max_shift: float = 0.05  # a fraction of the image's side
    max_contrast: float = 0.2
    attack_epsilon: float = 0.0  # the strongest attack, as a fraction of a volume's range; 0: none
    attack_levels: int = 4  # each half as strong as the next
    attack_steps: int = 10  # of PGD
    labelled_fraction: float = 1.0  # of the training patients; the others are left out
    init: Pretrained = None  # a contrastive sweep, whose encoder becomes the first eight layers
    largest_component: bool = True  # keep only a class's largest component, if val Dice rises
    precision: Literal["auto", "float32"] = "auto"

    def __post_init__(self) -> None:
        bounds.require_minimum(self, 0, "ortho_lambda", "dice_weight", "attack_epsilon")
        bounds.require_minimum(self, 0, "max_rotation", "max_zoom", "max_shift", "max_contrast")
        bounds.require_minimum(self, 1, "attack_levels", "attack_steps", "batch_size")
        bounds.require_minimum(self, 2, "width")
        bounds.require_positive(self, "lr")
        bounds.require_positive(self, "warmup", maximum=0.9)
        bounds.require_positive(self, "labelled_fraction", maximum=1)
        if self.init and self.orthogonality in ("cayley", "stiefel"):
            raise SettingError(
                "init",
                f"has unconstrained filters, which orthogonality = {self.orthogonality} cannot "
                "load. Remove init, or choose none, soft or conv.",
            )
        if self.dice_weight > 1:
            raise SettingError("dice_weight", f"must be at most 1, not {self.dice_weight}.")
