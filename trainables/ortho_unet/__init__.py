"""A UNet whose filters are made orthogonal.

T. Dargent, "Orthogonalité et diversité dans les filtres de ConvNet pour la segmentation", 2021.
"""

from trainables.ortho_unet.trainable import OrthoUNet

__all__ = ["OrthoUNet"]
