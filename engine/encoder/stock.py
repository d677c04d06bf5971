"""Running an encoder as transformers does. It suits any architecture, and the fused layers are held to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from turnout.engine.encoder.batch import Batch
from turnout.heads.errors import LoadError


class Stack(Protocol):
    """An encoder's layers, with one adapter or none."""

    description: str  # For logs.
    takes_padding: bool  # If not, each of a batch's groups must have sequences of just one length.

    def hidden(self, batch: Batch, depths: Sequence[int], note_progress: Callable[[], None]) -> list[Tensor]:
        """For each of the ascending `depths`, the [rows, width] that the model would give if it were cut there."""


class StockStack:
    """If several adapters share the model, `select_adapter` switches to this stack's."""

    description = "stock layers"
    takes_padding = False  # In some architectures it would change the results, through a convolution for one.

    def __init__(self, model: Any, select_adapter: Callable[[], None] = lambda: None) -> None:
        self._model = model
        self._select_adapter = select_adapter

    def hidden(self, batch: Batch, depths: Sequence[int], note_progress: Callable[[], None]) -> list[Tensor]:
        self._select_adapter()
        hidden_by_depth = []
        for depth in depths:
            outputs = []
            with _cut_after(self._model, depth):
                for group, tokens in zip(batch.groups, batch.by_group(batch.tokens), strict=True):
                    note_progress()
                    output = self._model(input_ids=tokens.view(group.count, group.length))
                    outputs.append(output.last_hidden_state.flatten(0, 1))
            hidden_by_depth.append(torch.cat(outputs))
        return hidden_by_depth


def path_of_layers(model: Any) -> str:
    """Where the model keeps its list of layers, such as "encoder.layer"."""
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return path
    raise LoadError(
        f"The layers of a {model.config.model_type} model are not one list, so it can be neither cut short nor tuned."
    )


@contextmanager
def _cut_after(model: Any, depth: int) -> Iterator[None]:
    if depth == model.config.num_hidden_layers:
        yield
        return
    path = path_of_layers(model)
    layers = model.get_submodule(path)
    model.set_submodule(path, layers[:depth])
    try:
        yield
    finally:
        model.set_submodule(path, layers)
