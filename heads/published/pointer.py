"""The pointer head, which scores a hidden state from each option against the one at the end of the prompt."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor


def pointer_shapes(size: int, width: int) -> dict[str, tuple[int, ...]]:
    return {"q.weight": (size, width), "q.bias": (size,), "k.weight": (size, width), "k.bias": (size,)}


def pointer_logits(head: Mapping[str, Tensor], vectors: Tensor, temperature: float) -> Tensor:
    """`vectors` is [options + 1, width], and its last row is the prompt's end."""
    keys = F.linear(vectors[:-1], head["k.weight"], head["k.bias"])
    query = F.linear(vectors[-1], head["q.weight"], head["q.bias"])
    return keys @ query / (len(query) ** 0.5 * temperature)
