"""Text to token ids, keeping a prompt's markup apart from users' text."""

import json
from array import array
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from turnout.heads.errors import BadRequest, LoadError, TooManyTokens

SLICE_CHARS = 1 << 16
PHRASES, PHRASE_CHARS = 512, 1 << 14
_FIXED_DAY = datetime(2026, 1, 1)


class Vocabulary:
    """Safe to share between threads."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._tokenizer = tokenizer
        # A tokenizer file may switch on truncation or padding, and neither may touch a request.
        spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._markup = Tokenizer.from_str(json.dumps(spec))
        # `split_special_tokens` is not enough: markers such as <think> are added but not "special".
        blanks = [added for added in spec["added_tokens"] if added["content"].isspace() and not added["special"]]
        self._controls = {added["id"] for added in spec["added_tokens"]} - {added["id"] for added in blanks}
        # Blanks outside the model's own table would be renumbered once the other added tokens are gone.
        blanks = [added for added in blanks if self._markup.model.token_to_id(added["content"]) is not None]
        self._text = Tokenizer.from_str(json.dumps(spec | {"added_tokens": blanks}))
        self._remembered = lru_cache(PHRASES)(lambda text: array("I", self.text(text)))

    def markup(self, text: str) -> list[int]:
        """For our own template text, in which control tokens count."""
        return _encode(self._markup, text)

    def text(self, text: str) -> list[int]:
        """For anything that came in a request. It never yields a control token by that token's name."""
        if len(text) > SLICE_CHARS:
            self._refuse_if_huge(text)
        ids = _encode(self._text, text)
        if self._controls.isdisjoint(ids):
            return ids
        # Some tokenizers also hold control tokens as ordinary pieces. Those are spelled out.
        return [piece for id_ in ids for piece in (self._spell(id_) if id_ in self._controls else [id_])]

    def phrase(self, text: str) -> Sequence[int]:
        """`text`, for the parts of a request that tend to come again, such as its questions."""
        return self._remembered(text) if len(text) <= PHRASE_CHARS else self.text(text)

    def next_token(self, prefix: str, word: str) -> int | None:
        """The one token with which a model would write `word` after `prefix`, if there is one."""
        *start, token = self.markup(prefix + word)
        if start == self.markup(prefix) and token not in self._controls:
            return token
        return self._text.token_to_id(word)

    def chat_frame(self, system: str) -> tuple[str, str]:
        """The chat template's text before and after a user's message, with thinking switched off."""
        if self._tokenizer.chat_template is None:
            return f"{self._tokenizer.bos_token or ''}{system}\n\n", "\n"
        slot = "\ue000"
        with_system = [{"role": "system", "content": system}, {"role": "user", "content": slot}]
        without_system = [{"role": "user", "content": f"{system}\n\n{slot}"}]
        for messages in (with_system, without_system):
            rendered = self._render(messages)
            if rendered.count(slot) == 1 and system in rendered:
                before, after = rendered.split(slot)
                return before, after
        raise LoadError("This model's chat template does not render a user's message as it is given.")

    def _render(self, messages: Sequence[dict[str, str]]) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages),
                    tokenize=False,
                    add_generation_prompt=True,
                    enable_thinking=False,
                    # Some templates print today's date, which would change the answers overnight.
                    strftime_now=_FIXED_DAY.strftime,
                )
            )
        except TemplateError:  # How a template says that it has no system role.
            return ""

    def _spell(self, control: int) -> list[int]:
        if control == self._tokenizer.unk_token_id:
            return [control]
        return [piece for char in str(self._markup.id_to_token(control)) for piece in _encode(self._text, char)]

    def _refuse_if_huge(self, text: str) -> None:
        """Tokenising megabytes takes seconds, so stop once the text is far past the limit."""
        count = 0
        for start in range(0, len(text), SLICE_CHARS):
            count += len(_encode(self._text, text[start : start + SLICE_CHARS]))
            if count > 2 * self.max_tokens:
                raise TooManyTokens(
                    f"A text of {len(text):,} characters is over {2 * self.max_tokens:,} tokens long; "
                    f"the limit for the state and one question is {self.max_tokens:,}."
                )


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        # Unlike `encode`, this skips the offsets and lets other threads run.
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    except TypeError:
        raise BadRequest("The request holds a lone surrogate, which is not valid Unicode text.") from None
