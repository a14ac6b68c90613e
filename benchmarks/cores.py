"""A training step on two cores, beside the same step on one.

python -m benchmarks.cores [contrastive:SIZE:WIDTH | soft:SIZE:WIDTH ...]
"""

import sys

from benchmarks.steps import StepProcess, describe_hardware, measure_interleaved

CASES = ["contrastive:64:16", "contrastive:128:32", "soft:96:16", "soft:160:32"]

if __name__ == "__main__":
    print(describe_hardware())
    print("| Case | One core, slices/s | Two | Ratio |\n" + "| --- " * 4 + "|")
    for case in sys.argv[1:] or CASES:
        servers = [StepProcess(case, "medsweep", threads) for threads in (1, 2)]
        rate_1, rate_2 = measure_interleaved(servers, rounds=5)
        for server in servers:
            server.stop()
        print(
            f"| {case} | {rate_1:.1f} | {rate_2:.1f} | {rate_2 / rate_1:.2f} |",
            flush=True,
        )
