"""Other makers' heads, adapters and tokenizers. Whatever is missing or misshapen stops the load by name."""

import pickle
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import Qwen2Tokenizer

from turnout.heads.bases.base import BaseRules
from turnout.heads.bases.files import Source, locate
from turnout.heads.errors import LoadError
from turnout.heads.formats.rows import CODES, MAX_OPTIONS
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.settings import read_settings
from turnout.heads.questions import as_text


class AdapterConfig(BaseModel):
    base_model_name_or_path: str | None = None
    revision: str | None = None


class TokenizerConfig(BaseModel):
    tokenizer_class: str | None = None


def first_present(source: Source, *names: str) -> str | None:
    return next((name for name in names if (source.path / name).exists()), None)


def file_holds(path: Path, text: str) -> bool:
    """False too if there is no such file."""
    return path.is_file() and text.encode() in path.read_bytes()


def single_tokens(vocabulary: Vocabulary, labels: Iterable[str]) -> list[int]:
    """One token for each label."""
    tokens = []
    for label in labels:
        if len(ids := vocabulary.text(label)) != 1:
            raise LoadError(f"This tokenizer lacks a single token for the label {label}.")
        tokens += ids
    return tokens


def option_codes(vocabulary: Vocabulary, before: str = "") -> dict[str, int]:
    """The token of each code (A to Z, AA, and so on) that is a single one together with `before`."""
    encoded = ((code, vocabulary.text(before + code)) for code in CODES)
    return dict(islice(((code, ids[0]) for code, ids in encoded if len(ids) == 1), MAX_OPTIONS))


def control_token(vocabulary: Vocabulary, name: str) -> int:
    if len(ids := vocabulary.markup(name)) != 1 or not vocabulary.has_control(name):
        raise LoadError(f"This tokenizer lacks the token {name}, which the model's prompt needs.")
    return ids[0]


def read_tensors(path: Path) -> dict[str, Any]:
    """Nested dicts are flattened with dots. A .pt file is read without running any code in it."""
    try:
        return _flat(torch.load(path, "cpu", weights_only=True) if path.suffix == ".pt" else load_file(path))
    except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError, EOFError, AttributeError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None


def checked(path: Path, tensors: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """`tensors` as fp32, if they are exactly those of `shapes`."""
    for name in sorted(shapes.keys() | tensors.keys()):
        if name not in tensors or name not in shapes:
            raise LoadError(f"{path} {'lacks the' if name in shapes else 'has the unexpected'} tensor {name}.")
        if (shape := tuple(getattr(tensors[name], "shape", ["no tensor"]))) != shapes[name]:
            raise LoadError(f"In {path}, {name} has the shape {shape}; it should be {shapes[name]}.")
    return {name: tensor.float() for name, tensor in tensors.items()}


def adapter_in(source: Source, subfolder: str) -> Path:
    path = source.inner(subfolder).path
    if not (path / "adapter_config.json").exists():
        raise LoadError(f"{source.name} lacks its adapter, {subfolder}/adapter_config.json.")
    return path


def base_of_adapter(source: Source) -> Source:
    config = read_settings(source.path / "adapter_config.json", AdapterConfig)
    if not config.base_model_name_or_path:
        raise LoadError(f"{source.name} does not name its base. Serve the base, and give this as an --adapter.")
    return locate(config.base_model_name_or_path, config.revision)


def makers_vocabulary(folder: Path, loaded: Vocabulary, rules: BaseRules) -> Vocabulary:
    """The tokenizer that `folder` names, which is the one that the decider was trained with.

    From version 5.18, transformers gives a Qwen3.5 model `Qwen3_5Tokenizer` even if its folder names `Qwen2Tokenizer`.
    The two split combining marks differently, such as the vowels of Devanagari and Arabic.
    """
    config_file = folder / "tokenizer_config.json"
    if rules < 2 or isinstance(loaded.tokenizer, Qwen2Tokenizer) or not config_file.exists():
        return loaded
    if read_settings(config_file, TokenizerConfig).tokenizer_class not in ("Qwen2Tokenizer", "Qwen2TokenizerFast"):
        return loaded
    return Vocabulary(Qwen2Tokenizer.from_pretrained(folder), loaded.max_tokens, loaded.images)


def _flat(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def name_and_description(name: str, description: Any) -> str:
    """Unlike our own `option_text`, this repeats a description that is the same as the name."""
    return name if description in (None, "") else f"{name}: {as_text(description)}"
