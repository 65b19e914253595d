"""`rl-prep view` as a process, and a headless Chromium that talks to nothing else."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_ONLY_LOOPBACK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def viewing(path, *flags):
    """Gives the printed address and the process. Ctrl-C must end it without a word."""
    command = [sys.executable, "-m", "rl_prep", "view", str(path), "--no-browser", *(flags or ("--port", "0"))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Open http://127.0.0.1:"), process.stderr.read()
            yield line.split()[1], process
        finally:
            process.send_signal(signal.SIGINT)
            told = process.communicate(timeout=60)[1]
        assert process.returncode == 0 and "Traceback" not in told, told


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=_ONLY_LOOPBACK) as browser:
        yield browser
