import pytest

from harness.scripted_sweeps import run_toy_search
from search.sweep.directory import read_manifest, write_manifest


@pytest.mark.parametrize("command", ["status", "report", "confirm", "export", "resume", "repair"])
@pytest.mark.parametrize(
    "content", ['{"name": "a web app"}', "[]", '{"format": 2', '{"format": 1}']
)
def test_unrelated_directory_is_rejected(medsweep, tmp_path, command, content):
    (tmp_path / "manifest.json").write_text(content)
    assert "is not a sweep" in medsweep(command, ".", status=2)


def test_newer_format_is_rejected(medsweep, tmp_path):
    run_toy_search(tmp_path / "s", "trials=1")
    write_manifest(tmp_path / "s", read_manifest(tmp_path / "s").with_changes(format=99))
    assert "newer medsweep" in medsweep("resume", "s", status=2)
