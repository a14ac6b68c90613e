"""Formats the messages that state a confirmation's verdict."""

from collections.abc import Sequence

from analysis.statistics import FEW_PATIENTS, Difference

_VERDICT_PHRASES = {
    "better": "is better than",
    "worse": "is worse than",
    "no_detectable_difference": "cannot be told apart from",
}


def describe_baseline_lead(candidate: str, metric: str, seed_count: int, shortfall: float) -> str:
    """Return the verdict when the baseline beat `candidate` on validation by `shortfall`."""
    return (
        f"No candidate beat the baseline's validation {_strip_val_prefix(metric)} on "
        f"{_describe_seeds(seed_count)}. The closest, {candidate}, trailed by {abs(shortfall):.3g}."
    )


def describe_comparison(chosen: str, metric: str, seed_count: int, difference: Difference) -> str:
    """Return the verdict on the `difference` between the `chosen` label and the baseline."""
    patient_count, basis = difference.patients, _describe_seeds(seed_count)
    if patient_count:
        basis += f" and {patient_count} test {'patient' if patient_count == 1 else 'patients'}"
    if difference.low is None or difference.high is None:
        hint = " Add seeds with --seeds." if seed_count > 1 and patient_count != 1 else ""
        return f"{chosen} led on validation, but {basis} are too few to tell if it is better.{hint}"
    caveat = ""
    if not patient_count:
        caveat = ", without a test set"
    elif patient_count < FEW_PATIENTS:
        caveat = ", and these are too few patients to tell with confidence"
    return (
        f"{chosen} {_VERDICT_PHRASES[difference.verdict]} the baseline: it gains "
        f"{difference.mean:+.3g} in {_strip_val_prefix(metric)} (95% interval "
        f"{difference.low:+.3g} to {difference.high:+.3g}) over {basis}{caveat}."
    )


def describe_identical_reruns(label: str, seeds: Sequence[int], has_test_patients: bool) -> str:
    """Return the error for a configuration whose training is the same for `seeds`."""
    if has_test_patients:
        alternative = "pass --seeds 1 to compare on the test patients alone"
    else:
        alternative = "its scores have no noise, and `medsweep status` gives the exact ranking"
    return (
        f"There is no verdict: the reruns of {label} are identical for the seeds "
        f"{', '.join(map(str, seeds))}, so they do not measure the noise of training. If the "
        "training code sets a constant seed, use context.seed instead and launch a new sweep. "
        f"If the model is deterministic, {alternative}."
        + (" The test patients have not been scored." if has_test_patients else "")
    )


def _describe_seeds(seed_count: int) -> str:
    return f"{seed_count} fresh seeds" if seed_count > 1 else "1 deterministic training run"


def _strip_val_prefix(metric: str) -> str:
    return metric.removeprefix("val/")
