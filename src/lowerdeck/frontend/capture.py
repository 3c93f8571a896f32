"""Exports a model once, without changing it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError, explained
from lowerdeck.frontend.aliasing import needs_functionalizing


class _OneMethod(nn.Module):
    """torch.export traces only `forward`."""

    def __init__(self, model: nn.Module, method: str) -> None:
        super().__init__()
        self.model_with_method = model
        self.method = method

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.model_with_method, self.method)(*args, **kwargs)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch's tracers warn, log and print partial graphs; the caller's terminal is not ours."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def _as_in_eval_mode(model: nn.Module) -> Iterator[None]:
    # The flags are set directly, because an override of `train()` may merge or freeze weights.
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def export(
    model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    if method != "forward":
        if not callable(getattr(model, method, None)):
            raise InputError(f"the model has no method '{method}'")
        if dynamic_shapes is not None:
            dynamic_shapes = _shapes_by_tensor(getattr(model, method), args, kwargs, dynamic_shapes)
        model = _OneMethod(model, method)
    # A tensor that is passed twice would be traced as one input, and the other ignored.
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
    with explained("torch.export cannot trace the model"), _as_in_eval_mode(model), torch.no_grad():
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)


def _shapes_by_tensor(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> dict[str, Any]:
    """Restates dynamic shapes for the wrapper, whose parameters are *args and **kwargs."""
    names = [*method.__code__.co_varnames[1 : 1 + len(args)], *kwargs]
    listed = [shapes.get(name) for name in names] if isinstance(shapes, dict) else list(shapes)
    positional = {"args": tuple(listed[: len(args)])} if args else {}
    return positional | ({"kwargs": dict(zip(kwargs, listed[len(args) :]))} if kwargs else {})


def functional(program: ExportedProgram) -> ExportedProgram:
    """The program with writes to views, buffers and inputs made explicit, if it has any."""
    if not needs_functionalizing(program.graph_module):
        return program
    with explained("PyTorch cannot make the model's in-place writes explicit"):
        return program.run_decompositions({})
