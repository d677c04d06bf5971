"""How a model is to be run. docs/serving.md describes each setting."""

from dataclasses import dataclass

from turnout.heads.errors import LoadError

CHOICES = {"engine": ("auto", "torch", "vllm"), "quantize": ("none", "int8", "fp8")}
LEAST = {"max_tokens": 1, "max_batch_tokens": 32, "max_queue": 1, "tensor_parallel": 1}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means a value that suits the model and the device."""

    engine: str = "auto"
    device: str = "auto"
    dtype: str = "auto"
    quantize: str = "none"
    tensor_parallel: int = 1
    cache_gib: float | None = None
    max_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_queue: int = 256
    background: bool = False  # True gives way to the process's other threads, for work that nobody waits for.
    calibrated: bool = True  # False gives the head's own probabilities, which is what a new calibration is fitted to.

    def __post_init__(self) -> None:
        for name, least in LEAST.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise LoadError(f"{name} is {value}; it must be at least {least}.")
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise LoadError(f"Unknown {name} {value!r}: use {', '.join(choices)}.")
