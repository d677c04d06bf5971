"""What the vLLM engine needs of a checkpoint's files: label rows, a shallower copy, and adapters as vLLM names them."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from turnout.engine.models import weights
from turnout.engine.models.adapters import PEFT_PREFIX, attach_adapters, read_adapter
from turnout.engine.tree.backbone import logit_scale
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import LoadError

LAYER = re.compile(r"(?:^|\.)layers\.(?P<number>\d+)\.")
HEAD = f"{PEFT_PREFIX}lm_head."
GENERATION_ONLY = "mtp"  # In the names of the layers that predict several tokens at once, which we never run.


class HeadChange(NamedTuple):
    """What a LoRA adapter adds to lm_head's weight: `up @ down`."""

    up: Tensor  # [vocabulary, rank]
    down: Tensor  # [rank, width], with the adapter's scale in it.


class WrittenAdapter(NamedTuple):
    rank: int
    head_change: HeadChange | None  # vLLM's pooling runner has no lm_head, so `LabelRows` must apply this.


class LabelRows:
    """Rows of the vocabulary matrix, read from the files. vLLM's own log-probabilities are capped, and rounded."""

    def __init__(self, base: BaseCheckpoint) -> None:
        config = weights.load_config(base).get_text_config()
        self._scale = logit_scale(config)
        self._files = _files_by_tensor(base)
        module = "embed_tokens." if config.tie_word_embeddings else "lm_head."
        # The full names of that module's tensors, by their last part.
        self._names = {
            name.split(module)[-1]: name for name in self._files if module in name and GENERATION_ONLY not in name
        }
        if "weight" not in self._names or self._names.keys() - {"weight", "bias"}:
            raise LoadError(
                f"{base.source.name} has no plain {module}weight, so its label rows cannot be read exactly."
            )
        self.change: HeadChange | None = None

    def __call__(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        weight = self._rows("weight", ids)
        bias = self._rows("bias", ids) if "bias" in self._names else torch.zeros(len(ids))
        if self.change:
            weight += self.change.up[list(ids)] @ self.change.down
        return weight * self._scale, bias * self._scale

    def _rows(self, part: str, ids: Sequence[int]) -> Tensor:
        name = self._names[part]
        with safe_open(self._files[name], "pt") as stored:
            whole = stored.get_slice(name)
            return torch.cat([whole[id_ : id_ + 1] for id_ in ids]).float()


def write_shallow(base: BaseCheckpoint, depth: int, folder: Path) -> Path:
    """A copy of the base with only its first `depth` layers. vLLM refuses tensors of layers that it does not run."""
    folder.mkdir()
    config = json.loads((base.weights.path / "config.json").read_bytes())
    text_config = config.get("text_config", config)
    text_config["num_hidden_layers"] = depth
    if "layer_types" in text_config:
        text_config["layer_types"] = text_config["layer_types"][:depth]
    (folder / "config.json").write_text(json.dumps(config))
    files = _files_by_tensor(base)
    for number, path in enumerate(sorted(set(files.values()))):
        with safe_open(path, "pt") as stored:
            names = (name for name, file in files.items() if file == path and _within(name, depth))
            save_file({name: stored.get_tensor(name) for name in names}, folder / f"{number}.safetensors")
    return folder


def write_adapter(source: Path, base: BaseCheckpoint, depth: int | None, folder: Path) -> WrittenAdapter:
    """Copy the adapter in `source` to `folder` as vLLM expects it, or refuse one that vLLM would not run exactly."""
    model = weights.skeleton(base)
    config, tensors = read_adapter(source, model)
    attach_adapters(model, {"checked": source})  # This refuses an adapter that lacks a tensor. vLLM would not.
    head = {name.removeprefix(HEAD): tensors.pop(name).float() for name in list(tensors) if name.startswith(HEAD)}
    has_uneven_ranks = (config.rank_pattern.keys() | config.alpha_pattern.keys()) - {"lm_head"}
    has_other_tensors = any(".lora_" not in name or "lora_embedding" in name for name in tensors)
    if has_uneven_ranks or has_other_tensors or config.use_dora:
        raise LoadError(
            f"The vLLM engine runs only LoRA of one rank on linear layers, and {source} is more than that. "
            "Use --engine torch."
        )
    if head.keys() - {"lora_A.weight", "lora_B.weight"}:
        raise LoadError(f"The adapter {source} replaces lm_head, which the vLLM engine cannot do. Use --engine torch.")

    # vLLM silently ignores an adapter whose names do not start as the checkpoint's own do.
    prefix = PEFT_PREFIX + _path_of_decoder(base)
    renamed = {}
    for name, tensor in tensors.items():
        if layer := LAYER.search(name):
            renamed[prefix + name[layer.start() :]] = tensor
    folder.mkdir()
    kept = {name: tensor for name, tensor in renamed.items() if _within(name, depth)}
    save_file(kept, folder / "adapter_model.safetensors")
    settings = {
        "r": config.r,
        "lora_alpha": config.lora_alpha,
        "use_rslora": config.use_rslora,
        "target_modules": sorted({_module_of(name) for name in renamed}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return WrittenAdapter(config.r, _head_change(head, config) if head else None)


def _module_of(lora_tensor: str) -> str:
    """Such as `q_proj`, for `….q_proj.lora_A.weight`."""
    *_, module, _factor, _weight = lora_tensor.split(".")
    return module


def _path_of_decoder(base: BaseCheckpoint) -> str:
    """What comes before `.layers.` in the names of the checkpoint's tensors."""
    return next(
        name[: layer.start()]
        for name in _files_by_tensor(base)
        if (layer := LAYER.search(name)) and GENERATION_ONLY not in name
    )


def _head_change(head: dict[str, Tensor], config: Any) -> HeadChange:
    rank = len(head["lora_A.weight"])
    scale = config.alpha_pattern.get("lm_head", config.lora_alpha) / (math.sqrt(rank) if config.use_rslora else rank)
    return HeadChange(up=head["lora_B.weight"], down=head["lora_A.weight"] * scale)


def _within(name: str, depth: int | None) -> bool:
    """Whether a model of `depth` layers has this tensor."""
    layer = LAYER.search(name)
    return not depth or not layer or int(layer["number"]) < depth


def _files_by_tensor(base: BaseCheckpoint) -> dict[str, Path]:
    """The file that holds each of the backbone's tensors."""
    files: dict[str, Path] = {}
    for path in base.weights.weight_files:
        if path not in base.files and not path.name.startswith("adapter_"):
            with safe_open(path, "pt") as stored:
                files |= dict.fromkeys(stored.keys(), path)
    return files
