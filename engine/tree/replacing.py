"""Putting modules of our own in the place of transformers', from outside the model."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import nn

from turnout.engine.models.internals import is_adapted
from turnout.engine.tree.internals.of_transformers import epsilon_of

ReplacementFor = Callable[[nn.Module], nn.Module | None]
LEAST_QUANTISED_WIDTH = 128  # Narrower linear layers are gates and routers, which cost little and decide much.


class Replacement(nn.Module):
    """A module that takes a stock module's place, and computes the same thing another way.

    It holds the stock module's own weights and children, under the same names and in the same order. So the model's
    parameter names do not change, and adapters attach, save and load as they do on the stock model.
    """

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.training = stock.training
        for name, parameter in stock.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, child in stock.named_children():
            self.add_module(name, child)


class Norm(Replacement):
    """The weight and epsilon of any known kind of RMS norm. Subclasses add a `forward`."""

    weight: nn.Parameter

    def __init__(self, stock: nn.Module) -> None:
        super().__init__(stock)
        self.epsilon = epsilon_of(stock)


def replace_modules(parent: nn.Module, replacement_for: ReplacementFor, undo: ExitStack | None = None) -> None:
    """Changes `parent` in place: each module below it gives way to what `replacement_for` returns, unless that is None.

    A module is offered before its own children, and after a replacement it is the new module's children that are
    offered. Nothing inside one of peft's layers is. Closing `undo` puts the old modules back.
    """
    for name, child in list(parent.named_children()):
        replace_child(parent, name, replacement_for, undo)
        if not is_adapted(child):
            replace_modules(getattr(parent, name), replacement_for, undo)


def replace_child(parent: nn.Module, name: str, replacement_for: ReplacementFor, undo: ExitStack | None) -> None:
    """`replace_modules` for one child alone."""
    child = getattr(parent, name)
    replacement = replacement_for(child)
    if replacement is not None:
        setattr(parent, name, replacement)
        if undo is not None:
            undo.callback(setattr, parent, name, child)
