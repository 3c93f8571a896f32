"""Writing files so that a failure never damages what was there."""

import os
import secrets
from pathlib import Path

from lowerdeck.errors import InputError


def write_atomically(path: str | os.PathLike[str], data: bytes | memoryview) -> None:
    destination = Path(path).resolve()
    partial = destination.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if Path(path).exists() and not Path(path).is_file():  # a device or a pipe must not be replaced
            Path(path).write_bytes(data)
            return
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
