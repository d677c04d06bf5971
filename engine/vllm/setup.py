"""Starting vLLM for a set of deciders, or refusing what it cannot run exactly."""

import json
import os
import weakref
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any

import torch

from turnout.engine.interface import Engine, Variant
from turnout.engine.models import weights
from turnout.engine.models.room import check_room, token_limit
from turnout.engine.settings import Settings
from turnout.engine.tree.budget import GIB
from turnout.engine.vllm.files import LabelRows, write_adapter, write_shallow
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import LoadError
from turnout.heads.formats.vocabulary import Vocabulary

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # Those that vLLM takes as its largest.


def start_vllm(base: BaseCheckpoint, checkpoints: Mapping[Variant, Checkpoint], settings: Settings) -> Engine:
    _check(base, checkpoints, settings)
    config = weights.load_config(base).get_text_config()
    (depth,) = {variant.depth for variant in checkpoints}
    max_tokens = token_limit(base, config.max_position_embeddings, settings.max_tokens)
    rows = LabelRows(base)
    vocabulary = Vocabulary(weights.load_tokenizer(base), max_tokens)
    formats = [checkpoint.format(vocabulary, rows, config.hidden_size) for checkpoint in checkpoints.values()]
    if any(format.two_way for format in formats):
        raise LoadError(f"{base.source.name} attends both ways, which needs --engine torch.")

    # vLLM otherwise reports its use to its makers, and opens a socket to a public address to learn its own.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # This process has threads.
    from vllm import AsyncEngineArgs
    from vllm.config import PoolerConfig
    from vllm.lora.request import LoRARequest

    from turnout.engine.vllm.engine import EVERY_TOKEN_TASK, LAST_TOKEN_TASK, MATCH_TOKENS, VllmEngine

    scratch = Path(mkdtemp(prefix="turnout-"))
    # vLLM may read an adapter late, so the folder lives as long as `rows`, which the engine keeps.
    weakref.finalize(rows, rmtree, scratch, ignore_errors=True)
    adapters, ranks = {}, []
    for number, (variant, checkpoint) in enumerate(checkpoints.items(), 1):
        if source := checkpoint.adapter or base.adapter:
            rank, rows.change = write_adapter(source, base, depth, scratch / str(number))
            if rows.change and checkpoint.adapter and len(checkpoints) > 1:
                raise LoadError("An adapter that changes lm_head must be served alone, as MODEL.")
            adapters[variant] = LoRARequest(str(number), number, str(scratch / str(number)))
            ranks.append(rank)
    recurrent = "linear_attention" in (getattr(config, "layer_types", None) or ())
    extra: dict[str, Any] = {"prefix_match_unit": MATCH_TOKENS} if recurrent else {}
    if adapters:
        rank = next((size for size in LORA_RANKS if size >= max(ranks)), max(ranks))
        extra |= {"enable_lora": True, "max_loras": len(adapters), "max_lora_rank": rank}
    # One engine has one pooling task, and the last token alone is far less to copy.
    task = LAST_TOKEN_TASK if all(format.reads_last_only for format in formats) else EVERY_TOKEN_TASK
    try:
        arguments = AsyncEngineArgs(
            model=str(write_shallow(base, depth, scratch / "model") if depth else base.weights.path),
            runner="pooling",
            convert="embed",
            pooler_config=PoolerConfig(
                task=task, seq_pooling_type="LAST", tok_pooling_type="ALL", use_activation=False
            ),
            skip_tokenizer_init=True,
            language_model_only=True,
            enable_prefix_caching=True,
            max_model_len=max_tokens,
            max_num_batched_tokens=settings.max_batch_tokens,
            dtype=settings.dtype,
            quantization="fp8" if settings.quantize == "fp8" else None,
            tensor_parallel_size=settings.tensor_parallel,
            kv_cache_memory_bytes=int(settings.cache_gib * GIB) if settings.cache_gib else None,
            enforce_eager=not torch.cuda.is_available(),
            disable_log_stats=True,
            **extra,
        )
        return VllmEngine(arguments, adapters, rows, recurrent, settings.max_queue)
    except (ValueError, RuntimeError, OSError) as error:
        raise LoadError(f"vLLM cannot load {base.source.name}: {str(error)[:1000]}") from None


def _check(base: BaseCheckpoint, checkpoints: Mapping[Variant, Checkpoint], settings: Settings) -> None:
    if find_spec("vllm") is None:
        raise LoadError(f"{base.source.name} with these options needs the vLLM engine. Install turnout[vllm].")
    device = weights.choose_device(settings.device)
    if settings.device not in ("auto", "cuda" if torch.cuda.is_available() else "cpu"):
        raise LoadError("The vLLM engine takes no --device. Choose its GPUs with CUDA_VISIBLE_DEVICES.")
    if settings.quantize == "int8":
        raise LoadError("--quantize int8 needs --engine torch.")
    if len({variant.depth for variant in checkpoints}) > 1:
        raise LoadError("These deciders run different numbers of layers, which needs --engine torch.")
    if base.adapter and any(checkpoint.adapter for checkpoint in checkpoints.values()):
        raise LoadError(f"An adapter on top of the one that {base.source.name} has needs --engine torch.")
    if (index := base.weights.path / "model.safetensors.index.json").exists():
        stored_bytes = json.loads(index.read_bytes()).get("metadata", {}).get("total_size", 0)
        loaded_bytes = stored_bytes / 2 if settings.quantize == "fp8" else stored_bytes
        check_room(base, loaded_bytes / settings.tensor_parallel, device, bytes_per_weight=torch.bfloat16.itemsize)
    for checkpoint in checkpoints.values():
        checkpoint.check_base()
