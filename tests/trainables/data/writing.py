"""Small scans for the tests of the data readers."""

import json

import nibabel as nib
import numpy as np

from trainables.data.inspection import inspect_dataset
from trainables.data.overview import compute_statistics
from trainables.data.readers.registry import make_reader

SHAPE = 16, 12, 4


def make_affine(spacing=(1, 1, 3), unit=1):
    """Return the affine of a scan with `spacing` in mm, converted by the factor `unit`."""
    return nib.affines.from_matvec(np.diag(spacing) * unit, np.array([7, -9, 4]) * unit)


def make_scan(seed, shape=SHAPE):
    """Return a random image and its mask. In the default `shape`, only slice 0 has foreground."""
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(0, max(1, n // 3)) for n in shape)] = 1
    return np.random.default_rng(seed).integers(1, 100, shape).astype(np.int16) + 99 * mask, mask


def save_nifti(path, voxels, affine=None, unit="unknown"):
    image = nib.Nifti1Image(voxels, make_affine() if affine is None else affine)
    image.header.set_xyzt_units(unit)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)


def write_cases(root, names=range(6), image="images/c{}.nii", mask="labels/c{}.nii", shape=SHAPE):
    for seed, name in enumerate(names):
        for pattern, voxels in zip((image, mask), make_scan(seed, shape), strict=True):
            save_nifti(root / pattern.format(name), voxels)


def write_descriptor(root, channels=("MRI",), **fields):
    content = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, "organ": 1}}
    (root / "dataset.json").write_text(json.dumps(content | fields))


def index_scans(root, **settings):
    """Index the scans in `root` with a NIfTI reader. Raises InputError if any is invalid."""
    index = inspect_dataset(make_reader("nifti", settings), root)
    index.raise_errors()
    return index


def read_slices(index):
    return [index.reader.read(scan) for scan in index.scans]


def get_counts(index):
    """Return the numbers of patients, volumes, slices and foreground slices."""
    summary = compute_statistics(index)
    return tuple(summary[key] for key in ("patients", "volumes", "slices", "marked_slices"))
