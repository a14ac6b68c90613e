import numpy as np
import pytest
from PIL import Image

from trainables.data.dataset import load_dataset
from trainables.data.phantoms.street import write_streets
from trainables.data.readers.cityscapes import CityscapesReader
from trainables.errors import InputError


def test_ids_become_19_classes_and_cities_keep_their_split(tmp_path):
    write_streets(tmp_path, images_per_city=1)
    mask = next((tmp_path / "gtFine" / "val").rglob("*.png"))
    Image.fromarray(np.tile(np.arange(192, dtype=np.uint8) % 34, (96, 1))).save(mask)
    dataset = load_dataset(CityscapesReader(size=32), tmp_path)
    training_ids = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
    expected = [training_ids.index(i) if i in training_ids else 255 for i in range(34)]
    assert dataset.val.volumes[0].mask()[0, 0, :34].tolist() == expected
    assert dataset.train.images.shape == (3, 3, 32, 64)
    assert dataset.split["val"] == ["westtown"]
    assert not dataset.split["test"]


def test_errors_name_their_files(tmp_path):
    write_streets(tmp_path, images_per_city=1)
    bad_value_mask, bad_size_mask, missing_mask, truncated_mask = sorted(
        (tmp_path / "gtFine").rglob("*.png")
    )
    Image.new("L", (192, 96), 99).save(bad_value_mask)
    Image.new("L", (10, 10), 7).save(bad_size_mask)
    missing_mask.unlink()
    truncated_mask.write_bytes(truncated_mask.read_bytes()[:60])
    with pytest.raises(InputError) as caught:
        load_dataset(CityscapesReader(size=32), tmp_path)
    for part in (
        f"{bad_value_mask}: holds",
        f"{bad_size_mask}: its size",
        f"no mask {missing_mask.name}",
        f"{truncated_mask}: not",
    ):
        assert part in str(caught.value)
