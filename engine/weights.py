"""Loading a base model and its LoRA adapters. Anything missing or left over stops the load."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from turnout.heads.errors import LoadError
from turnout.heads.files import Source

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    index = name.removeprefix("cuda").removeprefix(":") or "0"
    if not name.startswith("cuda") or not index.isdecimal():
        raise LoadError(f"Unknown device {name!r}: use auto, cpu, cuda or cuda:N.")
    if int(index) >= torch.cuda.device_count():
        raise LoadError(
            f"Device {name} was asked for, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs."
        )
    return torch.device("cuda", int(index))


def use_device(device: torch.device) -> None:
    """Triton launches its kernels on the thread's current GPU, whichever one their tensors are on."""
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
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def load_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    try:
        return AutoTokenizer.from_pretrained(source.path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot load the tokenizer of {source.name}: {error}") from None


def load_base(source: Source, device: torch.device, dtype: torch.dtype) -> Any:
    use_device(device)
    if not any(source.path.glob("*.safetensors")):
        raise LoadError(
            f"{source.name} has no .safetensors weights. Pickled weights can run code, so they are not read."
        )
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.path,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise LoadError(f"Cannot load {source.name}: {error}") from None
    model, report = loaded
    _refuse(source.name, "lacks", report["missing_keys"])
    return model.eval().requires_grad_(False)


def attach_adapters(model: Any, folders: Mapping[str, Path]) -> Any:
    """Put each adapter into `model` under its name, and return the peft model that switches between them."""
    from peft import LoraConfig, PeftConfig, PeftModel  # Seconds to import, and most servers have no adapter.

    wrapped: Any = None
    for name, folder in folders.items():
        if not (folder / "adapter_model.safetensors").exists():
            raise LoadError(f"{folder} has no adapter_model.safetensors. Pickled adapters are not read.")
        config = PeftConfig.from_pretrained(str(folder))
        if not isinstance(config, LoraConfig) or config.alora_invocation_tokens:
            raise LoadError(f"{folder} is not a plain LoRA adapter, which is the only kind that Turnout serves.")
        config.inference_mode = True
        try:
            if wrapped is None:
                wrapped = PeftModel(model, config, name)
            report = wrapped.load_adapter(str(folder), name, torch_device=str(model.device))
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"The adapter {folder} does not fit this base model: {str(error)[:500]}") from None
        _refuse(str(folder), "lacks", report.missing_keys)
        _refuse(str(folder), "has, and the base model has no place for,", report.unexpected_keys)
    return wrapped.eval()


def merge(wrapped: Any) -> Any:
    """Fold the one adapter into the weights, so that it costs nothing."""
    model = wrapped.get_base_model()
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    # Merging into one of two tied matrices would change the other too.
    if inputs.weight is outputs.weight and any(hasattr(layer, "base_layer") for layer in (inputs, outputs)):
        getattr(outputs, "base_layer", outputs).weight = torch.nn.Parameter(outputs.weight.clone(), requires_grad=False)
    return wrapped.merge_and_unload()


def check_switchable(model: Any) -> None:
    """Label rows are read from the vocabulary matrix once, so adapters that share a base must leave it alone."""
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear) or any(
        "modules_to_save" in name or "trainable_tokens" in name for name, _ in model.named_parameters()
    ):
        raise LoadError("An adapter that changes lm_head or replaces whole modules must be served alone, as MODEL.")


def _refuse(name: str, verb: str, tensors: Iterable[str]) -> None:
    if listed := sorted(tensors):
        more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
        raise LoadError(f"{name} {verb} the tensors {', '.join(listed[:3])}{more}.")
