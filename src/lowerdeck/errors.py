"""Every way in which lowerdeck refuses."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec


class LowerdeckError(Exception):
    """Base class of every refusal."""


class InputError(LowerdeckError):
    """A model, option, tensor or file that the caller gave is not usable."""


class VerificationError(LowerdeckError):
    """The compiled file does not give PyTorch's answer, or the vendor's runtime cannot run it."""


class RuntimeFailure(LowerdeckError):
    """A vendor's runtime or compiler rejected a file, or crashed on it."""


@dataclass(frozen=True)
class Problem:
    """One operator that cannot be lowered."""

    operator: str
    reason: str
    module: str = ""
    line: str = ""

    def __str__(self) -> str:
        place = f" in {self.module}" if self.module else ""
        return f"{self.operator}{place}: {self.reason}" + (f"\n      at {self.line}" if self.line else "")


class UnsupportedError(LowerdeckError):
    """The target cannot run the model. `problems` lists every operator at fault."""

    def __init__(self, summary: str, problems: Iterable[Problem] = ()) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__("\n  - ".join([summary, *map(str, self.problems)]))


class Decline(Exception):
    """Raised by an importer or lowering that cannot handle a node; another route is tried next."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Decline(reason)


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """For another library's work on the user's model or file, which can fail in any way."""
    try:
        yield
    except LowerdeckError:
        raise
    except Exception as error:
        raise InputError(f"{failure}: {type(error).__name__}: {str(error).strip()[:1500]}") from error


@contextlib.contextmanager
def naming(subject: object) -> Iterator[None]:
    """Says which file or sample an InputError is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error


def install_hint(extra: str) -> str:
    return f'In a checkout of lowerdeck, run: pip install ".[{extra}]"'


def require_extra(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise LowerdeckError(f"{purpose} needs the '{extra}' extra ({module} is not installed). {install_hint(extra)}")
