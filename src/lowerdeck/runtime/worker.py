"""A helper process for vendors' native code, so that a crash there is an error here."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any

from lowerdeck.errors import RuntimeFailure

_LOG_TAIL = 1200


class Worker:
    """Calls the functions of `lowerdeck.runtime.jobs` by name."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (lives as long as the process)
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._unanswered = 0
        self._preloaded: set[str] = set()
        self.released: list[int] = []
        """Programs to unload before the next job."""
        # With no PATH, Arm's reference model cannot start a debugger when it meets an error.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PATH": ""}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lowerdeck.runtime.jobs"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )
        atexit.register(self.close)

    @property
    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def _send(self, job: str, *arguments: Any) -> None:
        assert self._process.stdin
        released, self.released = self.released, []
        pickle.dump((job, arguments, released), self._process.stdin, protocol=5)
        self._process.stdin.flush()
        self._unanswered += 1

    def preload(self, module: str) -> None:
        """Starts an import that takes seconds, without waiting for it."""
        with self._lock:
            if module not in self._preloaded:
                self._preloaded.add(module)
                self._send("preload", module)

    def call(self, vendor: str, job: str, *arguments: Any) -> Any:
        assert self._process.stdout
        with self._lock:
            start = self._log.seek(0, os.SEEK_END)
            try:
                self._send(job, *arguments)
                while self._unanswered:
                    succeeded, result = pickle.load(self._process.stdout)
                    self._unanswered -= 1
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                status = self._process.wait()
                cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
                raise RuntimeFailure(f"{vendor} crashed ({cause}){self._logged_since(start)}") from None
            except BaseException:
                self.close()  # an interrupted exchange leaves the pipes out of step
                raise
            if not succeeded:
                raise RuntimeFailure(f"{vendor} failed: {result}{self._logged_since(start)}")
            return result

    def _logged_since(self, start: int) -> str:
        self._log.seek(start)
        text = self._log.read().decode(errors="replace").strip()
        return f"\n{text[-_LOG_TAIL:]}" if text else ""

    def close(self) -> None:
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()
            for pipe in (self._process.stdin, self._process.stdout):
                if pipe:
                    pipe.raw.close()  # type: ignore[attr-defined]  # without flushing into a dead process
            self._log.close()


_shared: Worker | None = None


def shared_worker() -> Worker:
    global _shared
    if _shared is None or not _shared.is_alive:
        _shared = Worker()
    return _shared
