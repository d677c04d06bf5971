"""Published architectures with random weights, and requests of random tokens. Time depends on neither."""

import random
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import AutoModel, AutoModelForCausalLM, Qwen3_5Config, Qwen3_5MoeTextConfig, Qwen3_5TextConfig

from turnout.heads.formats.image_layouts import DEFAULT_RESOLUTION, QwenLayout
from turnout.heads.images import DecodedImage
from turnout.heads.segments import Segment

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
TOWER_OF_4B = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
# Random layers at their usual scale drown the embeddings, and each magnifies the rounding of those before it, until
# two right paths differ by more than the engine's start-up check allows. So what they add is scaled down.
OUTPUT_PROJECTIONS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")
OUTPUT_SCALE = 0.006
QWEN_LAYOUT = QwenLayout(
    resample=Image.Resampling.BICUBIC,
    rescale_factor=1 / 255,
    mean=(0.5, 0.5, 0.5),
    std=(0.5, 0.5, 0.5),
    patch_side=16,
    merged_side=2,
    min_pixels=1 << 16,
    max_pixels=1 << 24,
)
IMAGE_TOKEN = 2
MARKER_TOKENS = {QwenLayout.START: [1], QwenLayout.CELL: [IMAGE_TOKEN], QwenLayout.END: [3]}


class Workload(NamedTuple):
    state_tokens: int
    questions: int
    question_tokens: int

    @property
    def tokens(self) -> int:
        return self.state_tokens + self.questions * self.question_tokens


SHORT_SINGLE = Workload(30, 1, 40)
SHORT = Workload(30, 6, 40)
LONG = Workload(2200, 5, 40)
SINGLE = Workload(460, 1, 40)
THREE_LONG = Workload(700, 3, 40)  # Each question's prompt is 740 tokens.


def request(rng: random.Random, workload: Workload, image: Segment | None = None) -> list[Segment]:
    """A new state, after any image, and questions that are read at their last token."""
    state, length = Segment(rng.choices(range(100, 2000), k=workload.state_tokens), image), workload.question_tokens
    return [
        Segment(rng.choices(range(100, 2000), k=length), state, [(length - 1, length)])
        for _ in range(workload.questions)
    ]


def build_with_tower(text_model: Any, tower_sizes: dict[str, int]) -> Any:
    """transformers' Qwen3.5 for images and text, around the decoder of `text_model`."""
    text_config = text_model.config
    vision_config = tower_sizes | {"out_hidden_size": text_config.hidden_size}
    config = Qwen3_5Config(text_config=text_config.to_dict(), vision_config=vision_config, image_token_id=IMAGE_TOKEN)
    with torch.device("meta"):
        whole = AutoModel.from_config(config)
    with text_model.device:
        whole.visual = AutoModel.from_config(config.vision_config, dtype=text_model.dtype)
    whole.language_model = text_model.model
    return whole.eval().requires_grad_(False)


def image_segment(pixels: Image.Image) -> Segment:
    """An image between its markers."""
    image = DecodedImage(pixels, sha256(pixels.tobytes()).digest(), b"", "image/png")
    return Segment(QWEN_LAYOUT.passage(image, DEFAULT_RESOLUTION, MARKER_TOKENS.__getitem__))


def build(config: Any, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Any:
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("mlp.gate.weight"):  # A router of zeros would send every token to the same experts.
            weight.normal_(std=0.02)
        elif name.endswith(OUTPUT_PROJECTIONS):
            weight.mul_(OUTPUT_SCALE)
    return model
