import pytest

from trainables.nn.batches import draw_shuffled_batches


@pytest.mark.parametrize(("slice_count", "shape"), [(64, (2, 32)), (65, (3, 32)), (7, (1, 7))])
def test_shuffled_batches_cover_all_slices_without_duplicates_in_batch(slice_count, shape):
    batches = draw_shuffled_batches(slice_count, 32)
    assert batches.shape == shape
    assert len(batches.unique()) == slice_count
    assert all(len(batch.unique()) == len(batch) for batch in batches)
