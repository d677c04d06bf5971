"""The settings files of d3 and pplx-decider."""

from bisect import bisect_left
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from turnout.heads.bases.temperatures import ShippedTemperature
from turnout.heads.formats.image_layouts import Resolution
from turnout.heads.published.settings import MakersSettings, Temperature

Probability = Annotated[float, Field(ge=0, le=1)]
BoxCalibration = list[tuple[Probability, Probability]]  # Pairs of a raw confidence and what it comes to.

# The bounds that its makers' code has for an image, where decision_config.json gives none.
MIN_PIXELS, D3_MAX_PIXELS, PPLX_MAX_PIXELS = 65_536, 1_638_400, 262_144


class TemperatureTable(MakersSettings):
    """A request has the temperature of the first bound that its number of questions is within, or else the last."""

    max_questions: list[PositiveInt]
    temperature: list[Temperature]

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if self.max_questions != sorted(set(self.max_questions)):
            raise ValueError("max_questions must rise")
        if len(self.temperature) != len(self.max_questions) + 1:
            raise ValueError("there must be a temperature for each of max_questions, and one more")
        return self

    def shipped(self) -> list[ShippedTemperature]:
        sizes = [*(f"up to {most} questions" for most in self.max_questions), "any more questions"]
        return [ShippedTemperature(size, value) for size, value in zip(sizes, self.temperature, strict=True)]

    def at(self, question_count: int) -> ShippedTemperature:
        return self.shipped()[bisect_left(self.max_questions, question_count)]


class Features(BaseModel):
    """What a release was shown to do well enough. Its other keys are about video."""

    question_types: list[str] = []  # Beyond noul, choice and score.
    image_placements: list[str] = []  # Of "state", "instructions" and "criteria".
    box_calibration: BoxCalibration | None = None

    @field_validator("box_calibration")
    @classmethod
    def _is_in_order(cls, pairs: BoxCalibration | None) -> BoxCalibration | None:
        if pairs and pairs != sorted(pairs):
            raise ValueError("the pairs must be in rising order")
        return pairs


class CodeSettings(MakersSettings):
    # Each question has a prompt of its own in any question mode.
    NO_BEARING = (
        "base_model revision model_type readout_dtype validated_length default_question_mode initial_artifact "
        "training_schedule"
    )

    format_version: Literal[1, 2] = 1
    format_id: Literal["d3-code-readout-v1"] | None = None
    prompt: Literal["d3", "pplx"] = "pplx"
    prompt_layout: Literal["header-v1"] | None = None
    codes: list[str]
    token_ids: list[int]
    temperature: Temperature = 1.0
    temperature_by_questions: TemperatureTable | None = None
    attention_mode: Literal["causal", "noncausal_full_attention", "prefix_bidir"] = "causal"
    pooling: Literal["last"] = "last"
    max_length: PositiveInt | None = None
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    systemone: Features | None = None

    @model_validator(mode="after")
    def _has_a_header_only_in_d3(self) -> Self:
        if self.prompt_layout and not self.is_d3:
            raise ValueError("prompt_layout is implemented only for d3's prompt")
        return self

    @property
    def is_d3(self) -> bool:
        return self.format_version == 1 and (self.format_id is not None or self.prompt == "d3")

    @property
    def shipped_temperature(self) -> ShippedTemperature:
        return ShippedTemperature("every question", self.temperature)

    @property
    def resolution(self) -> Resolution:
        usual_most = D3_MAX_PIXELS if self.is_d3 else PPLX_MAX_PIXELS
        return Resolution(min_pixels=self.min_pixels or MIN_PIXELS, max_pixels=self.max_pixels or usual_most)


class Joint(MakersSettings):
    NO_BEARING = "max_questions usage"

    version: Literal[3]
    template: Literal["joint-question-inline-readout-v1"]
    marker: Literal["<|fim_suffix|>"]
    readout_offset: Literal[0]
    max_length: PositiveInt | None = None


class BackboneConfig(BaseModel):
    model_type: Literal["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]
