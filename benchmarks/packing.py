"""Concurrent trials on one device, at the published scale. Needs only `trainables`.

python -m benchmarks.packing [contrastive:SIZE:WIDTH | soft:SIZE:WIDTH ...] [--trials 1 2 4]

Each trial is a process with one thread. The result is their total throughput in slices per second.
"""

import argparse
import statistics

import torch

from benchmarks.steps import StepProcess, describe_hardware
from trainables.runtime import profiling

CASES = ["contrastive:240:64", "soft:192:64"]
ROUNDS, ROUND_SECONDS = 3, 3


def measure_throughput(case, side, trials):
    """Return the total slices per second, and the maximum peak memory of a trial in MB."""
    servers, rates = [StepProcess(case, side) for _ in range(trials)], []
    for _ in range(1 + ROUNDS):
        for server in servers:
            server.start(ROUND_SECONDS)
        rates.append(sum(server.receive() for server in servers))
    return statistics.median(rates[1:]), max(server.stop() for server in servers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument(
        "--trials", type=int, nargs="+", default=[1, 2, profiling.MAX_TRIALS_PER_GPU]
    )
    arguments = parser.parse_args()
    print(describe_hardware())
    print(
        "| Case | Side | Trials | Slices/s | x expert | Peak MB, a trial |\n" + "| --- " * 6 + "|"
    )
    for case in arguments.cases:
        expert = None
        for side, trials in [("expert", 1), *(("medsweep", n) for n in arguments.trials)]:
            rate, peak = measure_throughput(case, side, trials)
            expert = expert or rate
            cells = case, side, trials, f"{rate:.1f}", f"{rate / expert:.2f}", f"{peak:.0f}"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
        if torch.cuda.is_available():
            count = profiling.count_fitting_trials(
                torch.cuda.mem_get_info()[0], profiling.add_memory_margin(peak * 2**20)
            )
            print(f"| {case} | about the default, before the data | {count} | | | |", flush=True)
