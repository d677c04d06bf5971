"""Putting a request's own messages through a chat template, so that only the template's markup is control tokens.

A template may trim, split or rearrange what it is given, so a request's text cannot be filled in afterwards. Instead,
each character with which a control token's name begins is disguised before the template runs, and restored once the
result has been cut at the control tokens.
"""

import re
from typing import Any

from turnout.heads.formats.vocabulary import Vocabulary

ESCAPE = "\ufdd0"  # One of Unicode's noncharacters. It is disguised too, so a request may still hold it.
SLOT = ESCAPE + "?"  # No disguised text has this, so it can mark a place in a message.
FIRST_DISGUISE = 0xE000  # In a block for private use, where no character is white space or has a capital.


class SafeTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        added = vocabulary.tokenizer.get_added_vocab()
        self._controls = {name: id_ for name, id_ in added.items() if vocabulary.has_control(name)}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._any_control = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        risky = sorted({ESCAPE, *(name[0] for name in self._controls)})
        disguises = {character: ESCAPE + chr(FIRST_DISGUISE + number) for number, character in enumerate(risky)}
        self._disguising = str.maketrans(disguises)
        self._originals = {disguise: character for character, disguise in disguises.items()}
        self._any_disguise = re.compile("|".join(self._originals))

    def disguised(self, content: Any) -> Any:
        """The same JSON value. Whatever came in a request must pass through this before `render`."""
        if isinstance(content, dict):
            return {self.disguised(key): self.disguised(value) for key, value in content.items()}
        if isinstance(content, list | tuple):
            return [self.disguised(item) for item in content]
        return content.translate(self._disguising) if isinstance(content, str) else content

    def render(self, messages: list[dict[str, Any]]) -> str | None:
        """Up to the start of the model's reply, with thinking off. None if the template rejects these messages."""
        try:
            return str(
                self._vocabulary.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
                )
            )
        except Exception:  # A template may fail in any way on a message with a shape that it does not expect.
            return None

    def tokens(self, rendered: str) -> list[int]:
        """Of some part of what `render` returned."""
        self._vocabulary.refuse_if_huge(rendered)  # Many short messages may add up to megabytes.
        tokens: list[int] = []
        for piece in filter(None, self._any_control.split(rendered)):
            if piece in self._controls:
                tokens.append(self._controls[piece])
            else:
                tokens += self._vocabulary.text(self._any_disguise.sub(lambda found: self._originals[found[0]], piece))
        return tokens
