"""A causal language model as a base for training. This is the only part of training that knows the tree engine."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn

from turnout.engine.batching.plan import whole_pass
from turnout.engine.interface import Variant
from turnout.engine.tree.backbone import Backbone, means
from turnout.heads.segments import Segment

# The linear layers that get an adapter. Routers and gates get none: a small change to them sends a token elsewhere.
ATTENTION_TARGETS = {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "in_proj_qkv", "in_proj_z", "out_proj"}
MLP_TARGETS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}
# In layers x width x tokens of one pass. Above this, a CPU recomputes activations for the backward pass instead of
# keeping them, as a GPU always does.
MAX_KEPT_ACTIVATIONS = 1e8


class CausalModel:
    """A `TrainableLanguageModel`. Tokens that segments share are computed once, as they are when serving."""

    def __init__(self, transformers_model: Any) -> None:
        self._backbone = Backbone(transformers_model, trains=True)
        self.device: torch.device = self._backbone.device
        self.dtype: torch.dtype = self._backbone.dtype
        self.max_positions = self._backbone.max_positions
        self.layer_count = len(self._backbone.layers)
        first_row, _ = self.output_rows([0])
        self.width = first_row.shape[1]

    def parameter_count(self, depth: int) -> int:
        return sum(weight.numel() for weight in self._backbone.layers[:depth].parameters())

    def use_layers(self, depth: int) -> None:
        self._backbone.select(Variant(depth=depth))

    def vectors(self, segments: Sequence[Segment]) -> list[Tensor]:
        return self._backbone.vectors(segments)

    def vectors_by_depth(self, segments: Sequence[Segment], depths: Sequence[int]) -> Tensor:
        backbone = self._backbone
        batch = whole_pass(segments, backbone.recurrent)
        hidden_by_depth: list[Tensor] = []

        def keep_output(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
            # A model that is cut after this layer still ends with the final norm. `output` is a batch of one.
            hidden_by_depth.append(backbone.decoder.norm(output[0]))

        with ExitStack() as hooks:
            for depth in depths[:-1]:
                hooks.enter_context(backbone.layers[depth - 1].register_forward_hook(keep_output))
            deepest = backbone.hidden(batch)
        return torch.stack([means(hidden, batch, segments) for hidden in (*hidden_by_depth, deepest)])

    def add_adapter(self, rank: int, max_pass_tokens: int) -> PeftModel:
        layers = self._backbone.decoder.layers  # Only those in use.
        if self.device.type == "cuda" or len(layers) * self.width * max_pass_tokens > MAX_KEPT_ACTIVATIONS:
            self._backbone.checkpoint_layers()
        config = LoraConfig(
            r=rank,
            lora_alpha=rank,
            target_modules=_adapter_targets(layers),
            layers_to_transform=list(range(len(layers))),
            task_type="CAUSAL_LM",
        )
        return cast(PeftModel, get_peft_model(self._backbone.model, config))

    def output_rows(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        return self._backbone.output_rows(ids)


def _adapter_targets(layers: nn.ModuleList) -> list[str] | str:
    """The known names that these layers have, or peft's word for every linear layer if they have none."""
    modules = dict(layers.named_modules())
    present = {path.split(".")[-1] for path, module in modules.items() if isinstance(module, nn.Linear)}
    has_experts = any("experts" in path for path in modules)
    wanted = ATTENTION_TARGETS if has_experts else ATTENTION_TARGETS | MLP_TARGETS
    return sorted(present & wanted) or "all-linear"
