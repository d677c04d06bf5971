"""A request's images in Turnout's own prompts: they go ahead of the text, which calls them by their numbers."""

from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.formats.wording import ImageWording
from turnout.heads.images import RequestImage, replace_references
from turnout.heads.questions import Question, Request
from turnout.heads.segments import Passage, join


class NumberedImages:
    """The images that all questions see are numbered from 1. Those that only one question refers to follow on."""

    def __init__(self, request: Request, vocabulary: Vocabulary, wording: ImageWording) -> None:
        self._request, self._vocabulary, self._wording = request, vocabulary, wording
        images = request.read_images()
        self._shared = [image for image in images if image.is_shared]
        self._unshared = {image.reference: image for image in images if not image.is_shared}
        self.shared_passage = self._passage(self._shared, first_number=1)  # Empty if there are none.
        self.state = replace_references(request.state, self._numbers(self._shared))

    def for_question(self, question: Question) -> tuple[Passage, Question]:
        """The images that are its own, and the question with numbers for its references."""
        own = [self._unshared[name] for name in self._request.references_of(question) if name in self._unshared]
        numbers = self._numbers(self._shared + own)
        texts = {name: value for name, value in question if name in ("instructions", "criteria")}
        reworded = question.model_copy(update=replace_references(texts, numbers))
        return self._passage(own, first_number=len(self._shared) + 1), reworded

    def _numbers(self, images: list[RequestImage]) -> dict[str, str]:
        return {
            image.reference: self._wording.reference.format(number=number)
            for number, image in enumerate(images, 1)
            if image.reference is not None
        }

    def _passage(self, images: list[RequestImage], first_number: int) -> Passage:
        """An image that stands alone has no caption, as in most of what vision models were trained on."""
        passages = [self._vocabulary.image(image.image, self._wording.resolution) for image in images]
        if first_number == len(passages) == 1:
            return passages[0]
        captioned = (
            join(self._vocabulary.phrase(self._wording.caption.format(number=number)), passage)
            for number, passage in enumerate(passages, first_number)
        )
        return join(*captioned)
