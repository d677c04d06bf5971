"""LoRA adapters on a loaded model. A tensor that is missing or left over stops the load."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from turnout.engine.models.internals import base_of, is_adapted
from turnout.heads.errors import LoadError

PEFT_PREFIX = "base_model.model."
# An adapter's names start from whatever it was trained on: a language model, its bare decoder, or a multimodal wrapper.
DECODER_PATH = re.compile(r"^(?:(?:model|language_model|text_model)\.)*(?=layers\.|embed_tokens\b)")


def read_adapter(folder: Path, model: Any) -> tuple[Any, dict[str, Tensor]]:
    """Its peft config and its tensors, under the names that `model` has."""
    from peft import LoraConfig, PeftConfig  # Seconds to import, and most servers have no adapter.

    if not (folder / "adapter_model.safetensors").exists():
        raise LoadError(f"{folder} has no adapter_model.safetensors. Pickled adapters are not read.")
    try:
        config, tensors = PeftConfig.from_pretrained(str(folder)), load_file(folder / "adapter_model.safetensors")
    except (ValueError, TypeError, KeyError, SafetensorError) as error:
        raise LoadError(f"Cannot read the adapter {folder}: {error}") from None
    if not isinstance(config, LoraConfig) or config.alora_invocation_tokens:
        raise LoadError(f"{folder} is not a plain LoRA adapter, which is the only kind that Turnout serves.")
    config.inference_mode = True
    if _is_encoder(model):
        return config, tensors
    return config, _rename_for(model, config, tensors, folder)


def _rename_for(model: Any, config: Any, tensors: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """The tensors under the path at which `model` has its decoder. The names in `config` are changed to match."""
    from peft.tuners.tuners_utils import check_target_module_exists

    modules = dict(model.named_modules())
    our_path = next(name for name, module in modules.items() if module is model.get_decoder()) + "."
    matches = (DECODER_PATH.match(name.removeprefix(PEFT_PREFIX)) for name in tensors)
    their_paths = {match.group() for match in matches if match}
    if len(their_paths) > 1:
        listed = " and with ".join(map(repr, their_paths))
        raise LoadError(f"The adapter {folder} mixes names that start with {listed}.")
    if their_paths <= {our_path}:
        return tensors

    # The config picks modules by patterns over their names. Replace those by the list of our modules that they pick.
    (their_path,) = their_paths
    config.target_modules = [
        name for name in modules if check_target_module_exists(config, DECODER_PATH.sub(their_path, name))
    ]
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    for by_module in (config.rank_pattern, config.alpha_pattern):
        if by_module:
            by_module.update({DECODER_PATH.sub(our_path, name): value for name, value in by_module.items()})
    return {
        PEFT_PREFIX + DECODER_PATH.sub(our_path, name.removeprefix(PEFT_PREFIX)): tensor
        for name, tensor in tensors.items()
    }


def attach_adapters(model: Any, folders: Mapping[str, Path]) -> Any:
    """Put each adapter into `model` under its name, and return the peft model that switches between them."""
    from peft import PeftModel, set_peft_model_state_dict

    # All are read first, since attaching one changes the names of the model's modules.
    adapters = {name: read_adapter(folder, model) for name, folder in folders.items()}
    wrapped: Any = None
    for name, (config, tensors) in adapters.items():
        try:
            if wrapped is None:
                wrapped = PeftModel(model, config, name)
            else:
                wrapped.add_adapter(name, config)
            report: Any = set_peft_model_state_dict(wrapped, tensors, name)
        except (ValueError, RuntimeError, KeyError) as error:
            raise LoadError(f"The adapter {folders[name]} does not fit this base model: {str(error)[:500]}") from None
        refuse_tensors(str(folders[name]), "lacks", (key for key in report.missing_keys if name in key.split(".")))
        refuse_tensors(str(folders[name]), "has, and the base model has no place for,", report.unexpected_keys)
    return wrapped.eval()


def merge(wrapped: Any) -> Any:
    """Fold the one adapter into the weights, so that it costs nothing."""
    model = wrapped.get_base_model()
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    # Merging into one of two tied matrices would change the other too.
    if not _is_encoder(model) and inputs.weight is outputs.weight and (is_adapted(inputs) or is_adapted(outputs)):
        base_of(outputs).weight = torch.nn.Parameter(outputs.weight.clone(), requires_grad=False)
    merged = wrapped.merge_and_unload()
    vars(merged).pop("peft_config", None)  # Or peft takes a later adapter for a second one.
    return merged


def check_switchable(model: Any) -> None:
    """Label rows are read from the vocabulary matrix once, so adapters that share a base must leave it alone."""
    changes_lm_head = not _is_encoder(model) and not isinstance(model.get_output_embeddings(), torch.nn.Linear)
    if changes_lm_head or any(
        "modules_to_save" in name or "trainable_tokens" in name for name, _ in model.named_parameters()
    ):
        raise LoadError("An adapter that changes lm_head or replaces whole modules must be served alone, as MODEL.")
    if any(config.bias != "none" for config in getattr(model, "peft_config", {}).values()):
        raise LoadError("An adapter that changes the base model's own biases must be served alone, as MODEL.")


def select_adapter(wrapped: Any, name: str | None) -> None:
    """Switch the peft model from `attach_adapters` to one of its adapters, or to none."""
    wrapped.base_model.set_adapter([name] if name else [], inference_mode=True)


def _is_encoder(model: Any) -> bool:
    """Every other base is loaded with its vocabulary matrix."""
    return model.get_output_embeddings() is None


def refuse_tensors(name: str, verb: str, tensors: Iterable[str]) -> None:
    """If there are any `tensors`, raise "NAME VERB the tensors ..."."""
    if listed := sorted(tensors):
        more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
        raise LoadError(f"{name} {verb} the tensors {', '.join(listed[:3])}{more}.")
