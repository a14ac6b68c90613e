"""Seeds, captures and restores the global random generators of Python, numpy and torch."""

import random
from typing import Any

import numpy as np
import torch


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed each global generator with `seed` itself, as a standalone script would."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def capture_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state()}
    gpu_state = {"cuda": torch.cuda.get_rng_state()} if device.type == "cuda" else {}
    return {**state, "torch": torch.get_rng_state(), **gpu_state}


def restore_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"])
