import signal
import subprocess
import sys

import pytest

from hvd import HVDError
from hvd.base.commands import for_stdout
from hvd.base.errors import printable

STOPPED = """
import signal, sys, time, typer
from hvd.base import commands

commands._SECONDS_TO_TIDY_UP = 0.2

def main():
    with commands.command():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            {}

typer.run(main)
"""


@pytest.mark.parametrize("reaction", ["pass", "sys.exit(0)", "time.sleep(600)"])
def test_no_library_can_hide_a_signal(reaction):
    command = [sys.executable, "-c", STOPPED.format(reaction)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 128 + signal.SIGTERM
    assert done.stderr.startswith("Error: Stopped by SIGTERM")


def test_control_codes_are_spelled_out_and_other_text_is_kept():
    codes = "\x1b[2J\x07\r\x08\x9b\u202e\ud800"
    assert printable(codes) == str(HVDError(codes)) == r"\x1b[2J\x07\r\x08\x9b\u202e\ud800"
    assert printable(text := "naïve\t日本語\n🙂") == text


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, r"\x1b[2J"), (False, "\x1b[2J")])
def test_only_a_pipe_gets_a_models_control_codes(monkeypatch, is_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert for_stdout("\x1b[2J") == shown
