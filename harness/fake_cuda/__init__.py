"""A fake CUDA that computes on the CPU: `with FakeCuda() as cuda:`, then use device "cuda".

It rejects what CUDA rejects, such as tensors from two devices in one operation, and counts memory,
kernels and synchronisations. It models neither the speed nor the rounding of a real GPU.
"""

import json
import os
from pathlib import Path

GPUS_VARIABLE = "FAKE_CUDA_GPUS"


def make_node_environment(*gpus):
    """Return environment variables that give a process `gpus`, each a dict of `FakeGpu` fields."""
    directories = Path(__file__).with_name("site"), Path(__file__).parents[2]
    return {GPUS_VARIABLE: json.dumps(gpus), "PYTHONPATH": os.pathsep.join(map(str, directories))}
