"""Wrappers that a single pass puts around a decoder's layers: to skip unread rows, or to save memory in training.

They go into a shallow copy of the decoder that lasts for that pass. The model itself is not changed, so its parameter
names stay as they are, and two passes can run in it at once.
"""

from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from turnout.engine.tree.internals.of_torch import with_child


class OnlyAtRows(nn.Module):
    """Runs `mlp` on some rows of its [1, rows, width] input, and gives zeros for the others."""

    def __init__(self, mlp: nn.Module, rows: Tensor) -> None:
        super().__init__()
        self.mlp = mlp
        self.rows = rows if len(rows) else rows.new_zeros(1)  # Not every kernel takes an empty input.

    def forward(self, x: Tensor) -> Tensor:
        row_count = x.shape[1]
        if len(self.rows) >= row_count:  # There is nothing to save.
            return self.mlp(x)
        output = self.mlp(x.index_select(1, self.rows))
        return output.new_zeros(1, row_count, output.shape[-1]).index_copy_(1, self.rows, output)


class Checkpointed(nn.Module):
    """Keeps only the layer's input for the backward pass, which runs the layer again.

    transformers' own checkpointing works only in training mode, which would also turn on the base model's dropout.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self.layer, *args, use_reentrant=False, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Some decoders ask a layer what type it is, to choose its mask."""
        layer = super().__getattr__("layer")
        return layer if name == "layer" else getattr(layer, name)


def skipping_unread_rows(decoder: Any, read_rows: Tensor) -> Any:
    """Nothing attends to the last layer's output, so this decoder runs that layer's MLP only on `read_rows`."""
    *earlier, last = decoder.layers
    last = with_child(last, "mlp", OnlyAtRows(last.mlp, read_rows))
    return with_child(decoder, "layers", nn.ModuleList([*earlier, last]))


def checkpointing(decoder: Any) -> Any:
    return with_child(decoder, "layers", nn.ModuleList(Checkpointed(layer) for layer in decoder.layers))
