"""What the vLLM engine needs of a checkpoint's files: label rows, a shallower copy, and adapters as vLLM names them."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from turnout.engine.models import weights
from turnout.engine.models.adapters import PEFT_PREFIX, attach_adapters, read_adapter
from turnout.engine.tree.backbone import logit_scale
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import LoadError

LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
HEAD = f"{PEFT_PREFIX}lm_head."


class LabelRows:
    """Rows of the vocabulary matrix, read from the files. vLLM's own log-probabilities are capped, and rounded."""

    def __init__(self, base: BaseCheckpoint) -> None:
        config = weights.load_config(base).get_text_config()
        self._scale, self._places = logit_scale(config), _places(base)
        wanted = "embed_tokens." if config.tie_word_embeddings else "lm_head."
        found = {name.rpartition(wanted)[2]: name for name in self._places if wanted in name and "mtp" not in name}
        if "weight" not in found or found.keys() - {"weight", "bias"}:
            raise LoadError(
                f"{base.source.name} has no plain {wanted}weight, so its label rows cannot be read exactly."
            )
        self._names = found
        self.change: tuple[Tensor, Tensor] | None = None  # An adapter's, as two factors.

    def __call__(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        weight = self._rows("weight", ids)
        bias = self._rows("bias", ids) if "bias" in self._names else torch.zeros(len(ids))
        if self.change:
            weight += self.change[0][list(ids)] @ self.change[1]
        return weight * self._scale, bias * self._scale

    def _rows(self, part: str, ids: Sequence[int]) -> Tensor:
        with safe_open(self._places[self._names[part]], "pt") as stored:
            whole = stored.get_slice(self._names[part])
            return torch.cat([whole[id_ : id_ + 1] for id_ in ids]).float()


def write_shallow(base: BaseCheckpoint, depth: int, folder: Path) -> Path:
    """vLLM refuses tensors of layers that it does not run."""
    folder.mkdir()
    config = json.loads((base.weights.path / "config.json").read_bytes())
    text = config.get("text_config", config)
    text |= {"num_hidden_layers": depth} | (
        {"layer_types": text["layer_types"][:depth]} if "layer_types" in text else {}
    )
    (folder / "config.json").write_text(json.dumps(config))
    places = _places(base)
    for number, path in enumerate(sorted(set(places.values()))):
        with safe_open(path, "pt") as stored:
            names = (name for name, place in places.items() if place == path and _within(name, depth))
            save_file({name: stored.get_tensor(name) for name in names}, folder / f"{number}.safetensors")
    return folder


def write_adapter(
    source: Path, base: BaseCheckpoint, depth: int | None, folder: Path
) -> tuple[int, tuple[Tensor, Tensor] | None]:
    """Returns its rank, and its change to lm_head, which vLLM's pooling runner does not have."""
    model = weights.skeleton(base)
    config, tensors = read_adapter(source, model)
    attach_adapters(model, {"checked": source})  # vLLM passes over what is missing.
    uneven = (config.rank_pattern.keys() | config.alpha_pattern.keys()) - {"lm_head"}
    if (
        uneven
        or config.use_dora
        or any(".lora_" not in name or "lora_embedding" in name for name in tensors if HEAD not in name)
    ):
        raise LoadError(f"The vLLM engine runs only LoRA of one rank on linear layers, and {source} is more than that.")
    head = {name.removeprefix(HEAD): tensors.pop(name).float() for name in list(tensors) if name.startswith(HEAD)}
    if head.keys() - {"lora_A.weight", "lora_B.weight"}:
        raise LoadError(f"The adapter {source} replaces lm_head, which the vLLM engine does not implement.")
    # vLLM silently ignores an adapter whose names do not start as the checkpoint's own do.
    prefix = next(
        name[: found.start()] for name in _places(base) if (found := LAYER.search(name)) and "mtp" not in name
    )
    kept = {
        PEFT_PREFIX + prefix + name[found.start() :]: t for name, t in tensors.items() if (found := LAYER.search(name))
    }
    folder.mkdir()
    save_file({name: t for name, t in kept.items() if _within(name, depth)}, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in kept})
    settings = {
        "r": config.r,
        "lora_alpha": config.lora_alpha,
        "use_rslora": config.use_rslora,
        "target_modules": targets,
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return config.r, _factors(head, config) if head else None


def _factors(head: dict[str, Tensor], config: Any) -> tuple[Tensor, Tensor]:
    rank = len(head["lora_A.weight"])
    scale = config.alpha_pattern.get("lm_head", config.lora_alpha) / (math.sqrt(rank) if config.use_rslora else rank)
    return head["lora_B.weight"], head["lora_A.weight"] * scale


def _within(name: str, depth: int | None) -> bool:
    found = LAYER.search(name)
    return not (depth and found and int(found[1]) >= depth)


def _places(base: BaseCheckpoint) -> dict[str, Path]:
    """The file that holds each of the backbone's tensors."""
    places: dict[str, Path] = {}
    for path in base.weights.weight_files:
        if path not in base.files and not path.name.startswith("adapter_"):
            with safe_open(path, "pt") as stored:
                places |= dict.fromkeys(stored.keys(), path)
    return places
