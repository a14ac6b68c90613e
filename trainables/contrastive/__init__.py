"""Semi-supervised contrastive learning with learned perturbations.

C. Ruppli, P. Gori, R. Ardon and I. Bloch, arXiv 2207.13367.
"""

from trainables.contrastive.trainable import Contrastive

__all__ = ["Contrastive"]
