"""The two ways in which published prompts show an image: ahead of the text, or where its reference stands."""

import uuid
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from turnout.heads.errors import BadRequest
from turnout.heads.formats.image_layouts import Resolution
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.images import Reference, references_in, replace_references, split_at_references
from turnout.heads.images.limits import MAX_IMAGES
from turnout.heads.questions import Request
from turnout.heads.segments import Passage, join


class MovedImages(NamedTuple):
    front: list[Passage]  # The images that go ahead of the state.
    state: str  # Its text, in which each reference has become a label.
    labels: dict[str, str]  # By reference, the label of its first use.


class PromptImages:
    """One request's images as tokens. A prompt shows an image again at each use of its reference."""

    def __init__(self, request: Request, vocabulary: Vocabulary, resolution: Resolution, most: int | None) -> None:
        """`most` is the makers' limit on the images in one prompt, if they have one."""
        self._request, self._vocabulary, self._most = request, vocabulary, most or MAX_IMAGES
        self.listed: list[Passage] = []  # Those of the request's `images`, which have no references.
        self.by_reference: dict[str, Passage] = {}
        for each in request.read_images():
            passage = vocabulary.image(each.image, resolution)
            if each.reference is None:
                self.listed.append(passage)
            else:
                self.by_reference[each.reference] = passage
        # A stand-in marks an image's place while a prompt's text is put together. No request can guess one.
        self.stand_ins = {reference: uuid.uuid4().hex for reference in self.by_reference}

    def moved_to_front(self, state: Any, label: Callable[[int, int], str]) -> MovedImages:
        """`label` is given an image's number, from 1, and the count of all of them."""
        pieces = split_at_references(state, self.by_reference)
        count = len(self.listed) + sum(isinstance(piece, Reference) for piece in pieces)
        self._check_count(count)
        front, texts = list(self.listed), []
        labels: dict[str, str] = {}
        for piece in pieces:
            if isinstance(piece, Reference):
                front.append(self.by_reference[piece.name])
                texts.append(label(len(front), count))
                labels.setdefault(piece.name, texts[-1])
            else:
                texts.append(piece)
        return MovedImages(front, "".join(texts), labels)

    def with_stand_ins(self, content: Any) -> Any:
        return replace_references(content, self.stand_ins)

    def in_place(self, text: str) -> Passage:
        """The tokens of a text that has stand-ins, with its images where those are."""
        images = {stand_in: self.by_reference[reference] for reference, stand_in in self.stand_ins.items()}
        pieces = split_at_references(text, images)
        self._check_count(len(self.listed) + sum(isinstance(piece, Reference) for piece in pieces))
        return join(*(self._vocabulary.text(each) if isinstance(each, str) else images[each.name] for each in pieces))

    def refuse_in_questions(self, allowed_fields: Collection[str] = (), labelled: Collection[str] = ()) -> None:
        """For a prompt that shows no image in a question. It may still name the `labelled` references there."""
        references = self.by_reference.keys() - set(labelled)
        for name, question in self._request.questions.items():
            for field, content in (("instructions", question.instructions), ("criteria", question.criteria)):
                if field not in allowed_fields and references_in(content, references):
                    raise BadRequest(
                        f"questions.{name[:80]}.{field}: this refers to an image, but this model takes no image there. "
                        "Put the reference in the state."
                    )

    def _check_count(self, count: int) -> None:
        if count > self._most:
            raise BadRequest(
                f"The request shows {count:,} images, counting each use of a reference; "
                f"this model reads at most {self._most}."
            )
