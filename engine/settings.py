"""How a model is to be run. Each setting is declared here alone.

Each is a keyword of `Decider`. One with a description is also a command-line option, with that as its help, and a
TURNOUT_* variable. This module must not import torch, since `turnout --help` reads it.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ModelWrapValidatorHandler, ValidationError, model_validator

from turnout.heads.errors import LoadError


class Settings(BaseModel):
    """None means a value that suits the model and the device. A wrong value raises `LoadError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    engine: Literal["auto", "torch", "vllm"] = Field(default="auto", description="auto, torch or vllm.")
    tensor_parallel: int = Field(default=1, ge=1, description="GPUs for one copy, on vLLM.")
    # `models/weights.py` checks these two when it resolves them, for training as well.
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    dtype: str = Field(default="auto", description="auto, bfloat16, float16 or float32.")
    quantize: Literal["auto", "none", "int8", "fp8"] = Field(
        default="auto", description="auto (what the decider's folder names), none, int8 (on a CPU) or fp8 (on a GPU)."
    )
    list_encoder: str = Field(
        default="auto", description="auto, none, or the sentence encoder that helps an untrained model with long lists."
    )
    vision: Literal["auto", "off"] = Field(
        default="auto", description="auto, or off to leave a vision tower unloaded and refuse images."
    )
    cache_gib: float | None = Field(
        default=None, ge=0, description="Memory for the engine's caches. The default suits the model and device."
    )
    max_tokens: int | None = Field(
        default=None, ge=1, description="Refuse a state and one question that come to more tokens than this."
    )
    max_batch_tokens: int | None = Field(default=None, ge=32, description="Tokens in one pass of the model.")
    max_queue: int = Field(default=256, ge=1, description="Waiting requests before a 529.")

    background: bool = False  # True gives way to the process's other threads, for work that nobody waits for.
    calibrated: bool = True  # False gives the head's own probabilities, which is what a new calibration is fitted to.

    @property
    def quantisation(self) -> str:
        """For an engine. By then, `auto` is left only where there is no folder to name one."""
        return "none" if self.quantize == "auto" else self.quantize

    @model_validator(mode="wrap")
    @classmethod
    def _explain_errors(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(given)
        except ValidationError as invalid:
            sentences = []
            for problem in invalid.errors():
                name = problem["loc"][0]
                if problem["type"] == "extra_forbidden":
                    sentences.append(f"There is no setting {name}. The settings are {', '.join(cls.model_fields)}.")
                else:
                    fix = problem["msg"].replace("Input should", "it must", 1)
                    sentences.append(f"{name} is {problem['input']!r}; {fix}.")
            raise LoadError(" ".join(sentences)) from None
