"""Faster stand-ins for a backbone's modules on a CPU. They hold the same weights, and are for inference only."""

from typing import Any

import torch
from torch import Tensor, nn

from turnout.engine.backbone import Backbone

onednn: Any = torch.ops.mkldnn


class PackedLinear(nn.Module):
    """A weight kept in oneDNN's own layout. Stock torch copies it into that layout on every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed, self.bias = onednn._reorder_linear_weight(linear.weight, 256), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return onednn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def tune(backbone: Backbone) -> None:
    if not torch.backends.mkldnn.is_available() or backbone.dtype == torch.float16:
        return
    for parent in list(backbone.layers.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, PackedLinear(child))
