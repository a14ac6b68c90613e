"""Training steps beside their literal versions, on one core or one GPU. Needs only `trainables`.

python -m benchmarks.steps [contrastive:SIZE:WIDTH | soft:SIZE:WIDTH | conv:SIZE:WIDTH ...]

Each implementation runs in a separate process. Rounds are interleaved, so load affects all equally.
"""

import multiprocessing
import resource
import statistics
import sys
import time

import numpy as np
import torch

from harness.reference.literal_contrastive import LiteralContrastive
from harness.reference.literal_unet import LiteralUNet
from trainables.contract import Context
from trainables.contrastive import Contrastive
from trainables.data.slices import Slices
from trainables.ortho_unet import OrthoUNet
from trainables.runtime.device import get_default_device, get_fastest_format, prepare_process

CASES = [  # for each method, the size used during optimisation and two held-out sizes
    *("contrastive:64:16", "contrastive:48:24", "contrastive:128:32"),
    *("soft:96:16", "soft:128:24", "soft:160:32", "conv:96:16"),
]
SIDES = ("literal", "expert", "medsweep")
ROUNDS, ROUND_SECONDS = 7, 0.5


def make_step(case, side):
    """Return a function that runs one training step, and its batch size."""
    method, size, width = (int(part) if part.isdigit() else part for part in case.split(":"))
    device, rng, expert = get_default_device(), np.random.default_rng(0), side == "expert"
    images = rng.random((32, 1, size, size)).astype(np.float16)
    masks = rng.integers(0, 4, (32, size, size), np.uint8)
    labels = rng.integers(0, 2, 32, np.uint8)
    context = Context(Slices(images, masks, labels, (), ("background", *"abc"), 0), device, 1, 0)
    x = torch.tensor(images, dtype=torch.float32, device=device)
    if method == "contrastive":
        config = Contrastive.Config(width=width)
        medsweep_model, literal = (
            Contrastive(config, context),
            LiteralContrastive(config, 1, device, expert),
        )
        batch = x, medsweep_model.y, medsweep_model.labelled
    else:
        config = OrthoUNet.Config(method, ortho_lambda=0.1, width=width)
        medsweep_model, literal = (
            OrthoUNet(config, context),
            LiteralUNet(config, 1, 4, device, expert),
        )
        batch = x[: config.batch_size], medsweep_model.masks[: config.batch_size]
    if (
        side != "medsweep"
    ):  # building medsweep's model disabled TF32, which would slow these on a GPU
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, expert
    model = medsweep_model if side == "medsweep" else literal
    return lambda: model.step(*batch), len(batch[0])


def serve_steps(case, side, pipe, threads):
    torch.set_num_threads(1)
    if side == "medsweep":
        prepare_process(threads)
    step, size = make_step(case, side)
    while (seconds := pipe.recv()) is not None:
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < seconds:
            step()
            count += 1
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        pipe.send(count * size / (time.perf_counter() - start))
    gpu_megabytes = torch.cuda.max_memory_reserved() / 2**20
    pipe.send(gpu_megabytes or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


class StepProcess:
    """A process that runs training steps for a requested time, and reports slices per second."""

    def __init__(self, case, side, threads=1):
        spawn = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = spawn.Pipe()
        spawn.Process(
            target=serve_steps, args=(case, side, child_pipe, threads), daemon=True
        ).start()
        child_pipe.close()  # so that `recv` raises instead of blocking if the child dies
        self.start, self.receive = self.pipe.send, self.pipe.recv

    def request(self, seconds):
        self.start(seconds)
        return self.receive()

    def stop(self):
        """Stop the process, and return its peak memory in MB."""
        return self.request(None)


def measure_interleaved(servers, rounds=ROUNDS):
    """Return the median slices per second of each of `servers`, after a warm-up round."""
    rates = [[server.request(ROUND_SECONDS) for server in servers] for _ in range(1 + rounds)]
    return [statistics.median(server_rates[1:]) for server_rates in zip(*rates, strict=True)]


def describe_hardware():
    device = get_default_device()
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    return f"{name}, {get_fastest_format(device)}, torch {torch.__version__}\n"


if __name__ == "__main__":
    print(describe_hardware())
    columns = "Literal, slices/s | Expert | medsweep | x literal | x expert"
    print(f"| Case | {columns} | Peak MB, each |\n" + "| --- " * 7 + "|")
    for case in sys.argv[1:] or CASES:
        servers = [StepProcess(case, side) for side in SIDES]
        literal, expert, medsweep_rate = measure_interleaved(servers)
        cells = [f"{rate:.1f}" for rate in (literal, expert, medsweep_rate)]
        cells += [f"{medsweep_rate / literal:.2f}", f"{medsweep_rate / expert:.2f}"]
        peaks = " / ".join(f"{server.stop():.0f}" for server in servers)
        print(f"| {case} | {' | '.join(cells)} | {peaks} |", flush=True)
