import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

NAMESPACE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]


@pytest.mark.slow
def test_default_launch_makes_no_network_request(tmp_path):
    if (
        not shutil.which("unshare")
        or subprocess.run([*NAMESPACE, "ip", "link"], capture_output=True).returncode
    ):
        pytest.skip("needs a network namespace, in which nothing can get out")
    (home := tmp_path / "home").mkdir()
    # Nothing of pytest's or CI's, under which MLflow would mute itself, and no switch of ours.
    clean = {
        "HOME": str(home),
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    probe = [sys.executable, "-m", "tests.support.privacy_probe", tmp_path]
    command = [*NAMESPACE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *probe]
    process = subprocess.run(command, env=clean, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    traffic = json.loads(process.stdout)
    assert len(traffic["requests"]) == 1, traffic["requests"]
    assert "/control" in traffic["requests"][0] and traffic["unroutable"] == 0
    assert len(traffic["listening"]) > 3, "Ray's ports were not seen"
    assert {host for host, _ in traffic["listening"]} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert traffic["auth"] == ["token"]
    home_entries = {str(path.relative_to(home)) for path in home.glob("*/*")}  # so nothing of Ray's
    assert home_entries <= {".cache/medsweep", ".cache/matplotlib", ".config/matplotlib"}
    assert all(path.is_dir() for path in home.iterdir())
