"""What a command does before it imports torch: fail on what is plainly wrong, and start the worker."""

from pathlib import Path

from lowerdeck.errors import InputError
from lowerdeck.options import TargetName
from lowerdeck.runtime import tools
from lowerdeck.runtime.worker import shared_worker


def start_tools(target: TargetName, verify: bool = True) -> None:
    """The worker then imports the vendor's packages while this process imports torch."""
    if target.is_installed:
        runtime = tools.EXECUTORCH if target.family == "xnnpack" else tools.REFERENCE_MODEL
        for module in [tools.VELA] * (target.family == "ethos-u") + [runtime] * verify:
            shared_worker().preload(module)


def require_existing(*paths: Path) -> None:
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")


def require_writable(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
