"""Choosing a device, and loading a base onto it. Anything missing or misshapen stops the load."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import logging

from turnout.engine.machine import nvidia
from turnout.engine.machine.threads import keep_within_cpu_quota
from turnout.engine.models.adapters import attach_adapters, merge, refuse_tensors
from turnout.engine.models.internals import cpu_multiplies_bfloat16
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import Source
from turnout.heads.errors import LoadError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# A checkpoint that was saved with no lm_head names its tensors from the decoder.
BARE_DECODER_KEYS = {r"^language_model\.": "model."}
# Idefics3 has no class for its language model alone, so that is loaded as the Llama or the like that it is.
IDEFICS3_KEYS = {r"^model\.text_model\.": "model."}
# The vision tower, which `towers.py` loads, and the heads for generating text.
UNUSED = re.compile(r"(^|\.)(visual|vision_model|connector|mtp|lm_head)\.")
ENCODER_POOLER = "pooler."  # A layer that BERT's first training needed. No vector comes from it, so it may be missing.


def choose_device(name: str) -> torch.device:
    """`auto` is the CPU only where there is no card, since the CPU has another default model and is far slower."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available() and not nvidia.has_card()):
        return torch.device("cpu")
    if not (named := re.fullmatch(r"auto|cuda(?::?(?P<index>[0-9]+))?", name)):
        raise LoadError(f"Unknown device {name!r}: use auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available() and nvidia.has_card():
        raise _unusable_card(nvidia.why_unusable())
    index = int(named["index"] or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        raise LoadError(f"Device {name} was asked for, but torch {torch.__version__} sees {count} GPUs.")
    device = torch.device("cuda", index)
    if reason := nvidia.why_no_kernels(device):
        raise _unusable_card(reason)
    return device


def _unusable_card(reason: str) -> LoadError:
    return LoadError(
        f"This machine has an NVIDIA card that torch cannot use: {reason} To run on the CPU, pass --device cpu."
    )


def use_device(device: torch.device) -> None:
    """Prepares the calling thread. Triton launches on the thread's current GPU, whichever one the tensors are on."""
    keep_within_cpu_quota()
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is the narrowest type that the hardware multiplies natively."""
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise LoadError(f"Unknown dtype {name!r}: use auto, {', '.join(DTYPES)}.")
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if cpu_multiplies_bfloat16() else torch.float32


def load_tokenizer(base: BaseCheckpoint) -> PreTrainedTokenizerBase:
    try:
        return AutoTokenizer.from_pretrained(base.tokenizer, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot load the tokenizer of {base.source.name}: {error}") from None


def whole_config(source: Source) -> Any:
    try:
        return AutoConfig.from_pretrained(source.path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot load {source.name}: {error}") from None


def load_config(base: BaseCheckpoint) -> Any:
    """The text model's, without any vision tower."""
    config = whole_config(_config_source(base))
    if config.model_type == "idefics3":
        config.text_config.tie_word_embeddings = config.tie_word_embeddings  # The outer config's is the one in force.
    if config.model_type.startswith(("qwen3_5", "idefics3")):
        quantisation = getattr(config, "quantization_config", None)  # Only the outer config has it.
        config = config.get_text_config()
        if quantisation:
            config.quantization_config = quantisation
    if base.kind and not base.encoder:
        config.is_causal = True  # Its format says which segments attend both ways.
    if not base.has_lm_head:
        config.tie_word_embeddings = True  # So that none is allocated.
    return config


def is_quantised(base: BaseCheckpoint) -> bool:
    stated = getattr(load_config(base), "quantization_config", None)
    return bool(stated) or (base.weights.path / "hf_quant_config.json").exists()


def skeleton(base: BaseCheckpoint) -> Any:
    """The model with no memory behind it, from its config alone."""
    try:
        with torch.device("meta"):
            return _model_class(base).from_config(load_config(base), trust_remote_code=False)
    except ValueError as error:
        raise LoadError(f"Cannot load {base.weights.name}: {str(error)[:300]}") from None


def load_base(base: BaseCheckpoint, device: torch.device, dtype: torch.dtype) -> Any:
    """Straight onto the device, with its makers' adapter merged in."""
    use_device(device)
    name = base.weights.name
    if not base.weights.weight_files:
        raise LoadError(f"{name} has no .safetensors weights. Pickled weights can run code, so they are not read.")
    is_idefics3 = whole_config(_config_source(base)).model_type == "idefics3"
    key_mapping = IDEFICS3_KEYS if is_idefics3 else None
    if base.backbone_inside:
        key_mapping = {rf"^{base.backbone_inside}\.": ""}
    try:
        with without_warnings() if key_mapping else nullcontext():  # transformers would list the rest as left over.
            loaded: Any = _model_class(base).from_pretrained(
                base.weights.path,
                config=load_config(base),
                dtype=dtype,
                device_map=device,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # So that they are reported by name.
                key_mapping=key_mapping if base.has_lm_head else BARE_DECODER_KEYS,
            )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise LoadError(f"Cannot load {name}: {error}") from None
    model, report = loaded
    refuse_tensors(name, "lacks", (key for key in report["missing_keys"] if not key.startswith(ENCODER_POOLER)))
    refuse_tensors(name, "has the wrong shape for", (key for key, *_ in report["mismatched_keys"]))
    if base.kind and not base.backbone_inside:  # Otherwise the format checks the tensors that are left over.
        refuse_tensors(name, "has no place for", (key for key in report["unexpected_keys"] if not UNUSED.search(key)))
    if base.encoder:
        refuse_tensors(name, "has no place for", (key for key in report["unexpected_keys"] if _is_inside(model, key)))
    model.eval().requires_grad_(False)
    return merge(attach_adapters(model, {"published": base.adapter})) if base.adapter else model


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silences transformers' own log."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def release_files(model: Any) -> None:
    """On a CPU, weights may map the checkpoint's files, which keeps every page that was ever read resident."""
    for weight in model.parameters():
        weight.data = weight.data.clone()


def _config_source(base: BaseCheckpoint) -> Source:
    if base.backbone_inside:
        return replace(base.weights, path=base.weights.path / base.backbone_inside)
    return base.weights


def _model_class(base: BaseCheckpoint) -> Any:
    return AutoModel if base.encoder else AutoModelForCausalLM


def _is_inside(encoder: Any, key: str) -> bool:
    """Whether a stored tensor belongs to the encoder itself, and not to a head that it was trained with."""
    path = key.removeprefix(f"{encoder.base_model_prefix}.").split(".")
    is_a_weight = path[-1] != "position_ids"  # Older releases of transformers stored these constants too.
    return is_a_weight and path[0] in dict(encoder.named_children())
