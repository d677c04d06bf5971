"""Text to token ids, keeping a prompt's markup apart from users' text."""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from jinja2 import TemplateError
from pydantic_core import from_json, to_json
from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from turnout.heads.errors import BadRequest, LoadError, TooManyTokens
from turnout.heads.formats.image_layouts import DEFAULT_RESOLUTION, ImageLayout, Resolution
from turnout.heads.images import DecodedImage
from turnout.heads.segments import Passage, Span

SLICE_CHARS = 1 << 16
PHRASES, PHRASE_CHARS = 512, 1 << 14
_FIXED_DAY = datetime(2026, 1, 1)
_CALL_FOR_TODAY = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<layout>.*?)(?P=quote)\s*\)""")


@dataclass(frozen=True)
class Frame:
    """Markup around a user's text, cut at the control tokens nearest to that text.

    A tokenizer merges nothing across those, so `opening + text(lead + ... + trail) + closing` are the
    tokens of the whole.
    """

    opening: list[int]
    lead: str
    trail: str
    closing: list[int]


@dataclass(frozen=True)
class NoImages:
    """Why a model cannot read images."""

    reason: str = "it has no vision tower."

    def refusal(self) -> BadRequest:
        return BadRequest(f"For this model, images are not supported: {self.reason}")


NO_TOWER = NoImages()
MADE_FOR_TEXT = NoImages("it was trained or calibrated for text alone. Serve its base, or make it again with images.")


class Vocabulary:
    """Safe to share between threads, apart from `tokenizer`. `images` says how the base's vision tower takes them."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_tokens: int, images: ImageLayout | NoImages = NO_TOWER
    ) -> None:
        self.max_tokens = max_tokens
        self.tokenizer = tokenizer
        # A tokenizer file may switch on truncation or padding, and neither may touch a request.
        spec = from_json(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._markup = Tokenizer.from_buffer(to_json(spec))
        # `split_special_tokens` is not enough: markers such as <think> are added but not "special".
        blanks = [added for added in spec["added_tokens"] if added["content"].isspace() and not added["special"]]
        self._controls = {added["id"] for added in spec["added_tokens"]} - {added["id"] for added in blanks}
        # Blanks outside the model's own table would be renumbered once the other added tokens are gone.
        blanks = [added for added in blanks if self._markup.model.token_to_id(added["content"]) is not None]
        self._text = Tokenizer.from_buffer(to_json(spec | {"added_tokens": blanks}))
        self._remembered = lru_cache(PHRASES)(lambda text: array("I", self.text(text)))
        self.images = images
        for marker in images.control_tokens if isinstance(images, ImageLayout) else ():
            if self._markup.token_to_id(marker) not in self._controls:
                self.images = NoImages(f"its tokenizer lacks the token {marker}.")

    def image(self, image: DecodedImage, resolution: Resolution = DEFAULT_RESOLUTION) -> Passage:
        """The tokens that stand for an image, with the model's markers around them. No pixel is touched."""
        if isinstance(self.images, NoImages):
            raise self.images.refusal()
        return self.images.passage(image, resolution, self.markup)

    def markup(self, text: str) -> list[int]:
        """For our own template text, in which control tokens count."""
        return _encode(self._markup, text)

    def text(self, text: str) -> list[int]:
        """For anything that came in a request. It never yields a control token by that token's name."""
        self.refuse_if_huge(text)
        ids = _encode(self._text, text)
        if self._controls.isdisjoint(ids):
            return ids
        # Some tokenizers also hold control tokens as ordinary pieces. Those are spelled out.
        return [piece for id_ in ids for piece in (self._spell(id_) if id_ in self._controls else [id_])]

    def phrase(self, text: str) -> Sequence[int]:
        """`text`, for the parts of a request that tend to come again, such as its questions."""
        return self._remembered(text) if len(text) <= PHRASE_CHARS else self.text(text)

    def text_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        """`text`, and the characters that each token covers."""
        self.refuse_if_huge(text)
        encoded = _encoding(self._text.encode_batch, text)
        pieces = [self._spell(id_) if id_ in self._controls else [id_] for id_ in encoded.ids]
        spans = [span for some, span in zip(pieces, encoded.offsets, strict=True) for _ in some]
        return [piece for some in pieces for piece in some], spans

    def frame(self, before: str, after: str) -> Frame:
        def controls(text: str) -> list[Span]:
            encoded = self._markup.encode(text, add_special_tokens=False)
            return [span for id_, span in zip(encoded.ids, encoded.offsets, strict=True) if id_ in self._controls]

        end = max((stop for _, stop in controls(before)), default=0)
        start = min((start for start, _ in controls(after)), default=len(after))
        return Frame(self.markup(before[:end]), before[end:], after[:start], self.markup(after[start:]))

    def own_frame(self) -> Frame:
        """What the tokenizer adds to any text by default, such as a start token."""
        encoded = self._markup.encode("x")
        own = [n for n, added in enumerate(encoded.special_tokens_mask) if not added]
        return Frame(encoded.ids[: own[0]], "", "", encoded.ids[own[-1] + 1 :])

    def check_cut(self, left: str, right: str) -> None:
        """A state is tokenised once for all its questions, so their prompts are cut where no token spans."""
        if self.text(left + right) != self.text(left) + self.text(right):
            raise LoadError(f"This tokenizer joins {left!r} to {right!r}, so its prompts cannot be cut there.")

    def has_control(self, text: str) -> bool:
        return not self._controls.isdisjoint(self.markup(text))

    def next_token(self, prefix: str, word: str) -> int | None:
        """The one token with which a model would write `word` after `prefix`, if there is one."""
        *start, token = self.markup(prefix + word)
        if start == self.markup(prefix) and token not in self._controls:
            return token
        return self._text.token_to_id(word)

    def chat_frame(self, system: str | None) -> tuple[str, str]:
        """The chat template's text before and after a user's message, with thinking switched off."""
        if self.tokenizer.chat_template is None:
            return f"{self.tokenizer.bos_token or ''}{system or ''}\n\n", "\n"
        slot = "\ue000"
        user = {"role": "user", "content": slot}
        with_system = [{"role": "system", "content": system or ""}, user]
        without_system = [{"role": "user", "content": f"{system}\n\n{slot}"}]
        for messages in ([user],) if system is None else (with_system, without_system):
            rendered = self._render(messages)
            if rendered.count(slot) == 1 and (system or "") in rendered:
                before, after = rendered.split(slot)
                return before, after
        raise LoadError("This model's chat template does not render a user's message as it is given.")

    def _render(self, messages: Sequence[dict[str, str]]) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages),
                    tokenize=False,
                    add_generation_prompt=True,
                    enable_thinking=False,
                    chat_template=_on_a_fixed_day(self.tokenizer.get_chat_template()),
                )
            )
        except TemplateError:  # How a template says that it has no system role.
            return ""

    def _spell(self, control: int) -> list[int]:
        if control == self.tokenizer.unk_token_id:
            return [control]
        return [piece for char in str(self._markup.id_to_token(control)) for piece in _encode(self._text, char)]

    def refuse_if_huge(self, text: str) -> None:
        """Tokenising megabytes takes seconds, so stop once the text is far past the limit."""
        count = 0
        for start in range(0, len(text), SLICE_CHARS) if len(text) > SLICE_CHARS else ():
            count += len(_encode(self._text, text[start : start + SLICE_CHARS]))
            if count > 2 * self.max_tokens:
                raise TooManyTokens(
                    f"A text of {len(text):,} characters is over {2 * self.max_tokens:,} tokens long; "
                    f"the limit for the state and one question is {self.max_tokens:,}."
                )


def _on_a_fixed_day(template: str) -> str:
    """Some templates print today's date, which would change the answers overnight.

    The date is written into the template, since transformers lets no function of ours reach one.
    """
    return _CALL_FOR_TODAY.sub(
        lambda call: call["quote"] + _FIXED_DAY.strftime(call["layout"]) + call["quote"], template
    )


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(_encoding(tokenizer.encode_batch_fast, text).ids)  # This one skips the offsets.


def _encoding(encode_batch: Callable[..., list[Encoding]], text: str) -> Encoding:
    try:
        return encode_batch([text], add_special_tokens=False)[0]  # Unlike `encode`, a batch lets other threads run.
    except TypeError:
        raise BadRequest("The request holds a lone surrogate, which is not valid Unicode text.") from None
