"""The time of each command other than training, and of reading scans cold and warm.

python -m benchmarks.commands [--brats DIRECTORY] [--acdc DIRECTORY] [--subjects N]

With --subjects, the cases are copied into a data set of N subjects, and the memory of a launch
is measured at the published 240 px.
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil

from harness.launching import MEDSWEEP, Launch
from spaces.loader import load_space
from trainables.data.dataset import load_dataset
from trainables.data.parallel import open_thread_pool
from trainables.data.phantoms.directory import get_phantom_directory
from trainables.data.readers.brats import BratsReader
from trainables.data.readers.registry import make_reader

SPACES = {"brats": "alpha_grid", "acdc": "ortho_lambda"}


def measure_seconds(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def time_commands(cwd, dataset, space, scans):
    """Return the seconds that each command takes, for two one-epoch trials at quick size."""

    def time_command(*command_arguments):
        return measure_seconds(lambda: Launch(cwd, *command_arguments, command=MEDSWEEP).finish())

    reader = make_reader(dataset, {"size": load_space(space).space.data.model_extra["size"]})
    seconds = {
        f"reading scans, {state}": measure_seconds(lambda: load_dataset(reader, scans))
        for state in ("cold", "warm")
    }
    for state in ("cold", "warm"):
        seconds[f"`data` at the published size, {state}"] = time_command(
            "data", scans, "--dataset", dataset
        )
    launch = "launch", "--space", space, "--quick", "--data", scans, "--out", dataset
    launch += "--trials", 2, "--epochs", 1
    time_command(*launch)
    for command_arguments in (
        ["--help"],
        ["spaces"],
        *([w, dataset] for w in ("status", "report", "export")),
    ):
        seconds[f"`{command_arguments[0]}`"] = time_command(*command_arguments)
    seconds["a relaunch with nothing to do"] = time_command(*launch)
    seconds["`predict`, every scan"] = time_command(
        "predict", dataset, scans, "--out", f"{dataset} out"
    )
    return seconds


def measure_large_dataset(cwd, scans, subjects):
    source_scans, root = BratsReader().find(scans).scans, cwd / "large"
    root.mkdir()

    def copy_case(number):
        scan = source_scans[number % len(source_scans)]
        image = nib.load(scan.images.files[0])
        # Avoids duplicate cases.
        voxels = np.roll(image.dataobj, number // len(source_scans), axis=0)
        nib.save(nib.Nifti1Image(voxels, image.affine), root / f"Brats18_{number}_flair.nii.gz")
        shutil.copy(scan.mask, root / f"Brats18_{number}_seg.nii.gz")

    with open_thread_pool() as pool:
        list(pool.map(copy_case, range(subjects)))
    os.environ["MEDSWEEP_CACHE"] = str(cwd / "large cache")
    flags = "--data", root, "--set", "params.width=2", "--set", "params.batch_size=2"
    start, running = time.monotonic(), Launch(cwd, "--space", "alpha_grid", *flags)
    peak, ready = 0, None
    while ready is None or time.monotonic() < ready + 25:
        assert running.process.poll() is None, running.output
        if ready is None and "Running up to" in running.output:
            ready = time.monotonic()
        with contextlib.suppress(psutil.Error):
            peak = max(peak, psutil.Process(running.process.pid).memory_info().rss)
        time.sleep(0.05)
    total = sum(process.memory_full_info().pss for process in running.list_processes())
    running.process.terminate()
    running.finish(143)
    cached = sum(path.stat().st_size for path in cwd.glob("large cache/slices/*"))
    print(f"\n| {subjects} subjects at 240 px | Cost |\n| --- | --- |")
    print(f"| cold, until Ray runs | {ready - start:.0f} s |")
    print(
        "| reading them, warm | "
        f"{measure_seconds(lambda: load_dataset(BratsReader(), root)):.1f} s |"
    )
    for name, size in (
        ("cache", cached),
        ("driver's peak", peak),
        ("all processes, training", total),
    ):
        print(f"| {name} | {size / 1e9:.1f} GB |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in SPACES:
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--subjects", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cwd = Path(scratch)
        os.environ["MEDSWEEP_CACHE"] = str(cwd / "cache")
        directories = {
            name: (
                getattr(arguments, name) or get_phantom_directory(make_reader(name, {}))
            ).resolve()
            for name in SPACES
        }
        brats, acdc = (time_commands(cwd, name, SPACES[name], directories[name]) for name in SPACES)
        print("| Seconds | BraTS | ACDC |\n| --- | --- | --- |")
        for name in brats:
            print(f"| {name} | {brats[name]:.2f} | {acdc[name]:.2f} |", flush=True)
        if arguments.subjects:
            measure_large_dataset(cwd, directories["brats"], arguments.subjects)
