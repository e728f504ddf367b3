import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
@pytest.mark.usefixtures("trio")  # which compiles most kernels, once for all workers
def test_all_that_runs_on_the_pretend_device(tmp_path):
    """Registering a device changes torch for good, so those tests get their own process."""
    folder = Path(__file__).with_name("on_device")
    command = [sys.executable, "-m", "pytest", "-q", folder, "--basetemp", tmp_path / "tests"]
    alone = {name: it for name, it in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    done = subprocess.run(command, capture_output=True, text=True, env=alone)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
