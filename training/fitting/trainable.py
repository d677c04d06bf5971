"""What training needs of a base model. The learners know no more of it than this.

`causal.py` implements it for causal language models, and `encoder.py` for encoders.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from peft import PeftModel
from torch import Tensor

from turnout.heads.segments import Segment


class TrainableModel(Protocol):
    """A stack of layers that turns segments into vectors: one for each of a segment's `reads`.

    Its own weights take no gradient, and it has no dropout. It starts with all of its layers in use.
    """

    device: torch.device
    dtype: torch.dtype
    width: int  # The length of a vector.
    layer_count: int  # Of the whole model, however many are in use.

    def parameter_count(self, depth: int) -> int:
        """Of the first `depth` layers. Times a number of tokens, this measures the work of running them."""

    def use_layers(self, depth: int) -> None:
        """From now on, run only the first `depth` layers."""

    def vectors(self, segments: Sequence[Segment]) -> list[Tensor]:
        """Each segment's [reads, width], in float32 on `device`. Gradients flow through them to the adapter."""

    def vectors_by_depth(self, segments: Sequence[Segment], depths: Sequence[int]) -> Tensor:
        """[depths, all the segments' reads, width]: what `vectors` would give at each depth, from a single pass.

        `depths` ascend, and end with the number of layers in use.
        """

    def add_adapter(self, rank: int, max_pass_tokens: int) -> PeftModel:
        """Put a new LoRA adapter on the layers in use. It changes no vector until it is trained.

        No pass will hold more than `max_pass_tokens`, which tells the model whether it must save memory.
        """


class TrainableLanguageModel(TrainableModel, Protocol):
    """A model that can also score a next token, which is how the `labels` head picks an option."""

    def output_rows(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The weight [ids, width] and bias [ids] that make these tokens' logits from a vector, on the CPU."""


def mixed_precision(model: TrainableModel) -> torch.autocast:
    """Trained weights are kept in float32. Inside this context they multiply in the base model's type."""
    return torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16)
