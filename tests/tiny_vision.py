"""Tiny real vision models, and stock transformers on them, which is what every path for images is held to."""

import json
from functools import cache

import numpy as np
import tiny
import torch
import transformers
from PIL import Image

from turnout.engine.tree.internals.of_transformers import without_kernel
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import locate
from turnout.heads.formats.image_layouts import DEFAULT_RESOLUTION, Size
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.images.forms import read_asset

KINDS = ("smolvlm", "qwen", "qwen_moe")
VOCAB = 768  # Room for `tiny`'s tokenizer and the tokens below.
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TILED_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"] + [
    f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)
]
# Unlike a real model's, these differ by colour, so that a mix-up shows.
NORMALISATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
# A token is 8 by 8 pixels. A tile is 4 by 4 tokens, and an image has at most 3 by 3 tiles.
TILE_SIDE = 32
TILED_PROCESSOR = NORMALISATION | {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 3 * TILE_SIDE},
    "max_image_size": {"longest_edge": TILE_SIDE},
}
# A token is 32 by 32 pixels, as in the real models.
QWEN_PROCESSOR = NORMALISATION | {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 4 * 32**2, "longest_edge": 1 << 24},
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "num_position_embeddings": 36,
    "out_hidden_size": tiny.SHAPE["hidden_size"],
    "initializer_range": 0.1,
}
# All three axes get some of the four frequencies that a tiny head has.
QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}


def picture(seed, width=100, height=70):
    """A Pillow image of coloured blocks and noise. Each seed gives another."""
    rng = np.random.default_rng(seed)
    blocks = Image.fromarray(rng.integers(0, 200, (3, 4, 3), np.uint8)).resize((width, height), Image.NEAREST)
    return Image.fromarray(np.array(blocks) + rng.integers(0, 56, (height, width, 3), np.uint8))


def decoded(image):
    """A Pillow image as `Request.read_images` gives it."""
    return read_asset(image, "image").decode()


@cache
def tokenizer(kind):
    built = tiny.tokenizer()
    built.add_tokens(TILED_TOKENS if kind == "smolvlm" else QWEN_TOKENS, special_tokens=True)
    return built


def model(kind):
    """The whole stock model, with its tower."""
    built = _smolvlm() if kind == "smolvlm" else qwen("hybrid_moe" if kind == "qwen_moe" else "hybrid", tokenizer(kind))
    return built.eval()


def qwen(text_kind, its_tokenizer, **sizes):
    """`tiny.model(text_kind)` under a tower. The tokenizer must have `QWEN_TOKENS` as added tokens."""
    text = tiny.model(text_kind, **{"vocab_size": VOCAB, "rope_parameters": dict(QWEN_ROPE)} | sizes)
    start, cell, end = its_tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=QWEN_TOWER | {"out_hidden_size": text.config.hidden_size},
        vision_start_token_id=start,
        image_token_id=cell,
        vision_end_token_id=end,
    )
    whole = _with_text_model(config, text)
    _stir(whole.model.visual)
    return whole


def _smolvlm():
    text = tiny.model("dense", vocab_size=VOCAB)
    tower = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": TILE_SIDE,
        "patch_size": 4,
        "initializer_range": 0.1,
    }
    config = transformers.Idefics3Config(
        text_config=text.config.to_dict(),
        vision_config=tower,
        scale_factor=2,
        image_token_id=tokenizer("smolvlm").convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    whole = _with_text_model(config, text)
    _stir(whole.model.vision_model)
    return whole


def _with_text_model(config, text):
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.get_decoder().load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


@torch.no_grad()
def _stir(tower):
    """Biases start as zeros and norms as ones, which would hide their loss."""
    for name, parameter in tower.named_parameters():
        if "norm" in name or name.endswith("bias"):
            parameter.add_(0.1 * torch.randn_like(parameter))


def save_processor(folder, kind="qwen"):
    settings = TILED_PROCESSOR if kind == "smolvlm" else QWEN_PROCESSOR
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def save(folder, kind):
    """A stock vision chat model's folder. `kind` is one of `KINDS`."""
    model(kind).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    save_processor(folder, kind)
    if kind != "smolvlm":  # The published configs differ in these from what transformers writes.
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"] |= {"model_type": config["model_type"], "deepstack_visual_indexes": []}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def stock(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def stock_inputs(folder, images, **size):
    """The image keywords of a stock model, from its Pillow-based processor. `size` overrides the processor's own.

    SmolVLM's own `longest_edge` enlarges every image to the most tiles.
    """
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    processor = getattr(transformers, settings["image_processor_type"] + "Pil").from_pretrained(folder)
    return dict(processor(images, size=settings["size"] | size, return_tensors="pt"))


class Album:
    """Makes passages of pictures for one model, and computes any segment that holds them on the stock model."""

    def __init__(self, folder):
        self.folder, self.base = folder, BaseCheckpoint.stock(locate(folder))
        self.stock = stock(folder)
        self.vocabulary = Vocabulary(transformers.AutoTokenizer.from_pretrained(folder), 10_000, self.base.images)
        self._inputs = {}

    def passage(self, image):
        passage = self.vocabulary.image(decoded(image))
        size = {}
        if not passage.views[0].has_grid_positions:
            size["longest_edge"] = TILE_SIDE * self.base.images.tiles_along(Size(*image.size), DEFAULT_RESOLUTION)
        self._inputs[passage.views[0].image_key] = stock_inputs(self.folder, [image], **size)
        return passage

    def plain_vectors(self, segment, stock_model=None):
        """One segment's reads. Its images must have been given to `passage`."""
        whole = segment.whole_passage()
        each = [self._inputs[view.image_key] for view in whole.views if view.number == 0]
        axis = 0 if each and "image_grid_thw" in each[0] else 1  # SmolVLM's are [1, tiles, ...].
        inputs = {name: torch.cat([one[name] for one in each], axis) for name in each[0]} if each else {}
        if spans := tiny.two_way_spans(segment):
            inputs["attention_mask"] = tiny.two_way_masks(len(whole), spans, "cpu")
            inputs["position_ids"] = self._stock_positions(whole.tokens, inputs)
        hidden = stock_hidden(stock_model or self.stock, whole.tokens, inputs)[segment.start :]
        return torch.stack([hidden[start:stop].mean(0) for start, stop in segment.reads])

    def _stock_positions(self, tokens, inputs):
        ids = torch.tensor([list(tokens)])
        is_image = (ids == self.stock.config.image_token_id).long()
        return self.stock.model.get_rope_index(ids, is_image, inputs.get("image_grid_thw"))[0]


def stock_hidden(stock_model, ids, image_inputs, **options):
    """[tokens, width] for one ordinary sequence, with `stock_inputs` for its images."""
    ids = torch.tensor([list(ids)])
    if "image_grid_thw" in image_inputs:
        options["mm_token_type_ids"] = (ids == stock_model.config.image_token_id).long()
    stock_model.model.rope_deltas = None  # Qwen3.5 remembers the last sequence's.
    with torch.no_grad(), without_kernel(stock_model):
        return stock_model.model(input_ids=ids, use_cache=False, **image_inputs, **options).last_hidden_state[0]
