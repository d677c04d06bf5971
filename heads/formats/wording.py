"""The `labels` head's fixed text and numbers. A decider's folder stores them, so that a new default leaves it alone."""

from operator import not_
from typing import Any

from pydantic import Field, PositiveFloat

from turnout.heads.formats.image_layouts import DEFAULT_RESOLUTION, Resolution
from turnout.heads.questions import Question, Schema


class ListWeights(Schema):
    """An option's logit in a long list is a sum of these times what they weigh. The prior's term is taken off."""

    reply: float  # The log-probability that the model replies with the option's name.
    prior: float  # The same when it is shown the list alone.
    similarity: float = 0.0  # The list encoder's cosine between the option and the state.


class ListEncoderName(Schema):
    name: str  # A Hub id or an absolute path.
    revision: str | None
    digest: str


class Untrained(Schema):
    """How a chat model is read if it was never trained on the prompt. `untrained.py` has the method."""

    temperatures: dict[str, PositiveFloat]  # By type of question. A long list has its weights instead.
    weights_alone: ListWeights
    weights_with_encoder: ListWeights
    encoder: ListEncoderName | None = None
    ignored_cosine: float = 0.3
    trusted_cosine: float = 0.5
    long_list_options: int = 16  # A choice with at least this many is a long list.
    # The model's whole reply, around a quoted name.
    option_reply: str = "The option that best fits the text is {name}."
    level_reply: str = "Answer: {name}"

    def trust_in_encoder(self, highest_cosine: float) -> float:
        """From 0, for `weights_alone`, to 1, for `weights_with_encoder`.

        If no option is near the state, the question is not one of likeness, or the encoder does not know the language.
        """
        share = (highest_cosine - self.ignored_cosine) / (self.trusted_cosine - self.ignored_cosine)
        return min(max(share, 0.0), 1.0)

    def is_long_list(self, question: Question) -> bool:
        return question.has_options and question.outcome_count >= self.long_list_options


class ImageWording(Schema):
    """What is different in the prompt for a request with images. `numbered_images.py` has the layout."""

    resolution: Resolution = DEFAULT_RESOLUTION
    system: str = "Answer the question about the image. Reply with only the label of the best option, or Yes or No."
    caption: str = "Image {number}:"  # Ahead of each image, unless there is only one.
    reference: str = "[image {number}]"  # In place of its reference in the request's text.
    # These two are for a template that ends at a colon, as those of SmolVLM's family do. It knows choices in
    # these words, and answers them far worse in ours.
    choices_after_colon: str = "\nChoices:{options}\nAnswer with the letter."
    reply_after_colon: str = " Answer:"  # In place of an empty `Wording.reply`.


class Wording(Schema):
    """With the defaults, it is the prompt that a `labels` head is trained on."""

    # The same in every request, so it is cached and costs next to nothing.
    system: str = "Answer the question about the text. Reply with only the label of the best option, or Yes or No."
    question: str = "Question: "
    option: str = "\n{label}. {text}"
    reply: str = ""  # What the model's turn starts with, ahead of an option's label.
    # A list of at least this many options goes ahead of a state that is shorter than it, where it is cached.
    list_first_options: int | None = 27
    untrained: Untrained | None = None  # In folders of version 4 and later.
    images: ImageWording | None = Field(default=None, exclude_if=not_)  # (5) Without it, images are refused.

    def gap_after(self, prompt: str) -> str:
        """What a model writes ahead of its reply's first word. SmolVLM's prompts end at "Assistant:", so it is a space.

        Text models with such a template were always read without it, and what was calibrated on them must hold.
        """
        return " " if self.images and prompt.endswith(":") else ""

    def label_lead(self, turn_change: str) -> str:
        """All that stands between the user's message and an option's label. `turn_change` is the template's part."""
        if self.images and self.gap_after(turn_change) and not self.reply:
            return turn_change + self.images.reply_after_colon
        return turn_change + self.reply

    def choice_list(self, options: str, turn_change: str) -> str:
        """`options` is the lines of a choice's options."""
        if self.images and self.gap_after(turn_change):
            return self.images.choices_after_colon.format(options=options)
        return options

    def for_digest(self) -> dict[str, Any]:
        """All that its answers depend on, which leaves out where the encoder is kept."""
        # Older calibrations name a digest without `untrained`, and older files of answers one without `images`.
        left_out: dict[str, Any] = {"untrained": {"encoder": {"name", "revision"}} if self.untrained else True}
        if self.images == ImageWording():
            left_out["images"] = True
        return self.model_dump(exclude=left_out)
