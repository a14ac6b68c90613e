"""Simulated sweeps and confirmations: false verdicts, the interval's coverage, and power.

python -m benchmarks.simulations.coverage [SWEEPS]
"""

import sys

from harness.simulations import folds as simulated_folds
from harness.simulations import races_on_folds
from harness.simulations.confirmation import NOISE_MODELS, simulate_confirmations

if __name__ == "__main__":
    sweeps = int(sys.argv[1]) if sys.argv[1:] else 1000
    print(
        "| Noise | Test patients | False `better` | Coverage | Effect | Power | Coverage with it |"
    )
    print("| --- " * 7 + "|")
    for name, world in NOISE_MODELS.items():
        effect = 0.6 if world.auc else 0.04
        for patients in (10, 50):
            (false, covered), (power, coverage_with_effect) = (
                simulate_confirmations(world, patients, e, sweeps) for e in (0, effect)
            )
            cells = f"{false:.1%} | {covered:.1%} | {world.truth(effect):.2f} | {power:.0%}"
            print(f"| {name} | {patients} | {cells} | {coverage_with_effect:.1%} |", flush=True)
    print("\n| Noise | Folds | Seeds | Coverage of gains | Coverage of effects |")
    print("| --- " * 5 + "|")
    for name, noise in {"training": (0.02, 0.005), "patients": (0.002, 0.05)}.items():
        for folds, seeds in ((2, 1), (4, 1), (4, 2)):
            gains, effects = simulated_folds.simulate_fold_coverage(folds, seeds, *noise, sweeps)
            print(f"| {name} | {folds} | {seeds} | {gains:.1%} | {effects:.1%} |", flush=True)
    print("\n| Noise | Effect | `better` | Confirm | Effects | Gains | The leader's gain |")
    print("| --- " * 7 + "|")
    for name, noise in races_on_folds.NOISES.items():
        for effect in (0.0, 0.03):
            fractions = races_on_folds.simulate_race_coverage(noise, effect, sweeps // 4)
            cells = " | ".join(f"{fraction:.1%}" for fraction in fractions.values())
            print(f"| {name} | {effect} | {cells} |", flush=True)
