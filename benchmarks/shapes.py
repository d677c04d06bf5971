"""Published architectures with random weights. Time does not depend on what the weights are."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3_5MoeTextConfig, Qwen3_5TextConfig

CONFIGS = {
    "0.8B": lambda: Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "4B": lambda: Qwen3_5TextConfig(hidden_size=2560, intermediate_size=9216, tie_word_embeddings=True),
    "35B-A3B": lambda: Qwen3_5MoeTextConfig(tie_word_embeddings=True),
}


def build(config: Any, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Any:
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):  # A router of zeros would send every token to the same experts.
            weight.normal_(std=0.02)
    return model
