"""The UNet's step with each orthogonality method, on one core or one GPU.

python -m benchmarks.methods [SIZE:WIDTH ...]
"""

import sys

from benchmarks.steps import StepProcess, describe_hardware, measure_interleaved

METHODS = "none", "soft", "conv", "cayley", "stiefel"

if __name__ == "__main__":
    print(describe_hardware())
    print(f"| Size and width | none, slices/s | {' | '.join(METHODS[1:])} |\n" + "| --- " * 6 + "|")
    for scale in sys.argv[1:] or ["96:16", "192:64"]:
        servers = [StepProcess(f"{method}:{scale}", "medsweep") for method in METHODS]
        rates = measure_interleaved(servers, rounds=3)
        for server in servers:
            server.stop()
        print(f"| {scale} | {' | '.join(f'{rate:.3g}' for rate in rates)} |", flush=True)
