import os
import stat

from tests.support.identifying_model import write_identifying_space


def test_created_files_are_private_and_existing_modes_are_unchanged(
    medsweep, tmp_path, monkeypatch
):
    previous_umask = os.umask(0o022)
    try:
        space, _ = write_identifying_space(tmp_path)
        for name in ("shared", "existing"):
            (tmp_path / name).mkdir()
        modes = {path: path.stat().st_mode for path in tmp_path.rglob("*")}
        monkeypatch.setenv("MEDSWEEP_CACHE", str(tmp_path / "cache"))
        launch = "launch", "--space", space, "--set", "params.x=[1]"
        medsweep(*launch, "--out", "sweeps/s", "--storage", "shared")
        medsweep("export", "sweeps/s", "--out", "exported")
        medsweep("data", "scans", "--dataset", "brats", "--out", "existing")
        monkeypatch.undo()  # the session's cache has an empty MLflow database to copy
        monkeypatch.chdir(tmp_path)
        medsweep(*launch, "--out", "sweeps/s", mlflow=True)
    finally:
        assert os.umask(previous_umask) == 0o022
    created = set(tmp_path.rglob("*")) - modes.keys()
    assert {"mlflow.db", "mlartifacts", "patients.csv", "slices"} <= {path.name for path in created}
    assert [path for path in created if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    assert {path: path.stat().st_mode for path in modes} == modes
