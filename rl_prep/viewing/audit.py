"""`inspect`'s findings for the page. It runs as a process of low priority, so that playing goes first."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

from rl_prep.core.arrays import Json
from rl_prep.remote.address import Place

_LOWEST_PRIORITY = 19


class Audit:
    def __init__(self, path: Place) -> None:
        self._path, self._lock, self._is_closed = path, threading.Lock(), False
        self._process: subprocess.Popen[bytes] | None = None
        self.findings: list[Json] = []
        self.kinds: dict[int, list[str]] = {}  # by episode
        self.checked = self.running = self.error = ""  # the first two are "", "numbers" or "frames"

    def start(self, *stages: str) -> None:
        """Each of "numbers" and "frames" in turn, unless it is under way."""
        with self._lock:
            if self.running or not stages:
                return
            self.running, self.error = stages[0], ""
        threading.Thread(target=self._run, args=stages, daemon=True).start()

    def _inspect(self, stage: str) -> None:
        command = [sys.executable, "-P", "-m", "rl_prep", "inspect", "--json", f"--{'no-' * (stage != 'frames')}frames"]
        with self._lock:
            if self._is_closed:
                return
            pipe = subprocess.PIPE
            self._process = subprocess.Popen([*command, "--", str(self._path)], stdout=pipe, stderr=pipe)
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)
        printed, told = self._process.communicate()
        if self._process.returncode:
            self.error = told.decode(errors="replace").rpartition("Error: ")[2].strip() or "The check was stopped."
            return
        findings, kinds = json.loads(printed)["findings"], dict[int, dict[str, None]]()
        for finding in findings:
            for id in finding["episodes"]:
                kinds.setdefault(id, {})[finding["kind"]] = None
        self.findings, self.kinds, self.checked = findings, {id: list(own) for id, own in kinds.items()}, stage

    def _run(self, *stages: str) -> None:
        try:
            for self.running in stages:
                self._inspect(self.running)
        finally:
            self.running = ""

    def of_episode(self, id: int) -> list[Json]:
        having = (own for own in self.findings if own["kind"] in self.kinds.get(id, ()) and id in own["episodes"])
        return [{"kind": own["kind"], "step": own["steps"][own["episodes"].index(id)]} for own in having]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.kill()
