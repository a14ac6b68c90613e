"""Helpers for tests that run medsweep's commands in the test process."""

from harness.in_process import run_in_process


def run_command(*arguments, status=0, workers=1, mlflow=False, report=False, backend=None):
    """Run `medsweep ARGUMENTS`, assert that it exits with `status`, and return its output.

    The other parameters are those of `run_in_process`.
    """
    exit_status, output = run_in_process(
        *arguments, workers=workers, mlflow=mlflow, report=report, backend=backend
    )
    assert exit_status == status, f"exit {exit_status}\n{output}"
    return output


def make_set_flags(*assignments):
    """Return a `--set` flag for each PATH=VALUE in `assignments`."""
    return [argument for assignment in assignments for argument in ("--set", assignment)]


def write_model(directory, body, params="x = [1.0, 2.0]", head="", top="", fields=""):
    """Write a subclass of `Toy` and its space file to `directory`, and return the space's path.

    `body` is the source of its methods, `fields` that of its extra `Config` fields, and `top` that
    of module-level statements. `head` and `params` are the TOML before and in `[params]`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "model.py").write_text(
        "from dataclasses import dataclass\n"
        f"from harness.toy import Toy\n{top}\n\n"
        "class Model(Toy):\n"
        "    @dataclass(frozen=True)\n"
        f"    class Config(Toy.Config):\n        {fields or 'pass'}\n{body}"
    )
    space = directory / "model.toml"
    space.write_text(
        'trainable = "model.py:Model"\nobjective = { "val/score" = "max" }\nepochs = 3\n'
        f"{head}\n[params]\n{params}\n"
    )
    return space
