"""Counts the kernels and synchronisations of a UNet step on a GPU, using the fake CUDA.

python -m benchmarks.operations
"""

from benchmarks.methods import METHODS
from benchmarks.steps import make_step
from harness.fake_cuda.mode import FakeCuda


def count_operations(method):
    with FakeCuda() as gpu:
        step, _ = make_step(f"{method}:32:4", "medsweep")
        step()  # the first step also creates the optimiser's state
        gpu.reset_counters()
        step()
    return gpu.operations.total(), gpu.waits.total()


if __name__ == "__main__":
    print("| Method | Operations | Waits |\n| --- | --- | --- |")
    for method in METHODS:
        print("| {} | {} | {} |".format(method, *count_operations(method)))
