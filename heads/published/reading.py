"""Other makers' settings and heads. Whatever is missing, misshapen or not implemented stops the load by name."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch
import yaml
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from turnout.heads.errors import LoadError
from turnout.heads.files import Source, locate

M = TypeVar("M", bound=BaseModel)
Kind = Literal["noul", "choice", "score"]
Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class AdapterConfig(BaseModel):
    base_model_name_or_path: str | None = None
    revision: str | None = None


def read_settings(path: Path, schema: type[M]) -> M:
    try:
        text = path.read_text(encoding="utf-8")
        return schema.model_validate(yaml.safe_load(text) if path.suffix == ".yaml" else json.loads(text))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))} is {str(e['input'])[:60]!r}: {e['msg']}" for e in error.errors())
        raise LoadError(f"{path} has a setting that is missing or not implemented. {'; '.join(problems)}.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None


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


def _flat(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat
