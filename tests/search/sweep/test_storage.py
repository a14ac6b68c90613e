from harness.launching import TOY
from search.sweep.storage import Storage


def test_move_to_alias_of_same_storage_deletes_nothing(tmp_path):
    storage = Storage(str(tmp_path / "one"))
    storage.create()
    storage.write("a.weights.pt", b"weights")
    (tmp_path / "link").symlink_to(tmp_path / "one")
    storage.copy_to(Storage(str(tmp_path / "link")), move=True)
    assert storage.list_files() == ["a.weights.pt"]


def test_checkpoints_move_to_new_storage_unless_abandoned(medsweep, tmp_path):
    def count_weights(directory):
        return len(list((tmp_path / directory).rglob("*.weights.pt")))

    medsweep("launch", "--space", TOY, "--trials", 2, "--out", "s")
    medsweep("resume", "s", "--storage", "first")
    assert (count_weights("s"), count_weights("first")) == (0, 2)
    medsweep("resume", "s", "--storage", "second", "--abandon-storage", "--trials", 3)
    assert (count_weights("first"), count_weights("second")) == (2, 1)
