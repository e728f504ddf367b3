import subprocess
import sys
from pathlib import Path


def test_all_that_runs_on_the_pretend_device(tmp_path):
    """Registering a device changes torch for good, so those tests get their own process."""
    folder = Path(__file__).with_name("on_device")
    command = [sys.executable, "-m", "pytest", "-q", folder, "--basetemp", tmp_path / "tests"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
