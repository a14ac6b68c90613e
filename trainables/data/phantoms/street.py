"""Synthetic street scenes, written as PNG in the Cityscapes layout."""

from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from trainables.data.cityscapes_labels import CLASS_IDS, IMAGE_SUFFIX, MASK_SUFFIX

_CITIES = {"train": ("northtown", "southtown", "easttown"), "val": ("westtown",)}
_HEIGHT, _WIDTH = 96, 192
_EGO_VEHICLE = 1  # an id that is ignored


def write_streets(root: Path, images_per_city: int = 24) -> None:
    """Write `images_per_city` images with their masks to `root`, for each of four cities."""
    rng = np.random.default_rng(0)
    colours = rng.uniform(30, 225, (34, 3))
    for split, cities in _CITIES.items():
        for city, number in product(cities, range(images_per_city)):
            ids = _generate_street_labels(rng)
            shades = colours + rng.normal(0, 15, colours.shape)
            pixels = shades[np.asarray(ids)] + rng.normal(0, 25, (_HEIGHT, _WIDTH, 3))
            photograph = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            for subdirectory, suffix, image in (
                ("leftImg8bit", IMAGE_SUFFIX, photograph),
                ("gtFine", MASK_SUFFIX, ids),
            ):
                directory = root / subdirectory / split / city
                directory.mkdir(parents=True, exist_ok=True)
                image.save(directory / f"{city}_{number:06}_000019{suffix}")


def _generate_street_labels(rng: np.random.Generator) -> Image.Image:
    ids = Image.new("L", (_WIDTH, _HEIGHT), CLASS_IDS["sky"])
    draw, horizon = ImageDraw.Draw(ids), int(rng.integers(40, 56))

    def draw_objects(name: str, count: int, width: int, height: int, ground: int) -> None:
        for left in rng.integers(-width // 2, _WIDTH, count).tolist():
            top = ground - height * rng.uniform(0.6, 1)
            draw.rectangle((left, top, left + width, ground), CLASS_IDS[name])

    draw_objects("building", 4, 40, 44, horizon)
    draw_objects("vegetation", 3, 20, 26, horizon)
    draw.rectangle((0, horizon, _WIDTH, _HEIGHT), CLASS_IDS["sidewalk"])
    draw.polygon(
        [(80, horizon), (112, horizon), (_WIDTH, _HEIGHT), (0, _HEIGHT)], CLASS_IDS["road"]
    )
    draw_objects("car", 2, 30, 18, horizon + 24)
    draw_objects("person", 2, 7, 24, horizon + 16)
    draw.rectangle((0, _HEIGHT - 6, _WIDTH, _HEIGHT), _EGO_VEHICLE)
    return ids
