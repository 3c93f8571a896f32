"""The `lowerdeck` command. Each command imports what it needs, so that `--help` and `inspect` start at once."""

import atexit
import contextlib
import gc
import os
import sys


def main() -> None:
    status = 1

    # Registered first, so it runs last. Tearing down torch's modules would take another half second.
    @atexit.register
    def leave_at_once() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(status)

    gc.set_threshold(200_000)  # importing torch makes millions of objects, and no garbage
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # on a busy machine, spinning threads starve each other
    from lowerdeck.cli.commands import lowerdeck

    try:
        lowerdeck(prog_name="lowerdeck")
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else 1
        raise
