"""Digests that say whether two questions, options or lists are the same, without holding their text."""

import json
from collections.abc import Iterable
from hashlib import blake2b
from typing import Annotated

from pydantic import PlainSerializer

from turnout.heads.questions import Question, option_text

# Written in order, so that the same fit always gives the same file.
Keys = Annotated[frozenset[str], PlainSerializer(sorted)]


def question_key(question: Question) -> str:
    """Of the type, the instructions and a score's levels. The name and the options are no part of it."""
    return digest(json.dumps(question.wording()))


def listed_texts(question: Question) -> list[str]:
    """What may change while the question stays the same.

    That is a choice's options, or as one item, a noul's criteria or a box's instructions.
    """
    if question.has_options:
        return [option_text(name, description) for name, description in question.described_outcomes().items()]
    return [] if question.lists_outcomes else [digest(json.dumps(question.unlisted_criteria))]


def option_names(texts: Iterable[str]) -> frozenset[str]:
    """Digests of the options without their descriptions, so that a new description leaves an option known."""
    return frozenset(digest(text.partition(": ")[0]) for text in texts)


def list_key(texts: Iterable[str]) -> str:
    """The same for any order of the texts."""
    return digest(json.dumps(sorted(texts)))


def digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
