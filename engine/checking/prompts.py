"""Reading a decider's prompts back as text, and holding them to what docs/architecture.md says that they are.

This restates the layouts of our own two heads on purpose: a check that built them with the formats' own code would
share that code's faults.
"""

from collections.abc import Iterator, Sequence
from string import ascii_uppercase, digits

import torch
from torch import Tensor

from turnout.engine.checking.answers import LabelledPrompt
from turnout.engine.checking.questions import NAME, PLAIN_QUESTIONS, probabilities
from turnout.engine.checking.report import Finding, Status
from turnout.engine.loading import Served
from turnout.engine.models import weights
from turnout.heads.formats.format import Readout, render
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.formats.wording import Wording
from turnout.heads.questions import Question, Request, as_text
from turnout.heads.segments import Segment

REQUESTS = [request for plain in PLAIN_QUESTIONS for request in plain.requests()]
SLOT = "\ue000"  # Stands for the user's message in a chat template.
FIRST_TOKENS = 4
MOST_PROBABILITY_ERROR = 1e-3  # Both sides start from the same cached vector.


class PromptReader:
    def __init__(self, served: Served) -> None:
        self.served = served
        base = served.checkpoint.base
        images = served.format.no_images or base.images
        self.vocabulary = Vocabulary(weights.load_tokenizer(base), served.max_tokens, images)

    def judge(self) -> Finding:
        for request in REQUESTS:
            for fault in self._faults(request):
                prompt = self._text(self._readout(request).segments[-1].path())
                advice = "Do not rely on its answers. This is a fault in Turnout: please report it."
                return Finding("Prompt", Status.FAILED, f"{fault} The prompt is {prompt!r}", advice)
        if self.served.checkpoint.wording:
            proven = "have the documented layout, and each answer is read at its own label"
        elif self.served.checkpoint.head == "set":
            proven = "have the layout that set heads are trained on"
        else:
            proven = "hold the state, the question and every option"
        return Finding("Prompt", Status.PASSED, f"{len(REQUESTS)} prompts {proven}.")

    def first_tokens(self) -> Sequence[int]:
        """How its prompts begin."""
        return self._readout(REQUESTS[0]).segments[0].path()[:FIRST_TOKENS]

    def yes_or_no_prompts(self) -> list[LabelledPrompt]:
        """Empty unless it has the labels head."""
        wording = self.served.checkpoint.wording
        return [
            LabelledPrompt(self._readout(request).segments[-1].path(), self._label_tokens(question, wording))
            for request in REQUESTS
            if wording and (question := request.questions[NAME]).type == "noul"
        ]

    def _faults(self, request: Request) -> Iterator[str]:
        question, readout = request.questions[NAME], self._readout(request)
        segments = readout.segments + (readout.options.segments if readout.options else [])
        texts = [self._text(segment.path()) for segment in segments]
        for part in (as_text(request.state), as_text(question.instructions), *_options(question)):
            if not any(_squeezed(part) in _squeezed(text) for text in texts):
                yield f"The model is never shown {part!r}."
        if wording := self.served.checkpoint.wording:
            yield from self._labels_faults(request, readout, wording)
        elif self.served.checkpoint.head == "set":
            layout = _set_layout(request)
            if list(map(_squeezed, texts)) != list(map(_squeezed, layout)):
                yield f"A set head must be shown {layout!r}."

    def _labels_faults(self, request: Request, readout: Readout, wording: Wording) -> Iterator[str]:
        question = request.questions[NAME]
        asked = f"{as_text(request.state)}\n\n{wording.question}{as_text(question.instructions)}"
        if _squeezed(wording.system) not in _squeezed(self._text(readout.segments[0].path())):
            yield "The system message is missing."
        if any(segment.reads != ((len(segment.tokens) - 1, len(segment.tokens)),) for segment in readout.segments):
            yield "The model must be read at the end of its prompt."
        if wording.untrained and question.type == "score":
            yield from self._own_words_faults(request, readout, wording, asked)
            return

        (segment,) = readout.segments
        lines = zip(_labels(question), _options(question), strict=False)
        listed = "".join(wording.option.format(label=label, text=option) for label, option in lines)
        ending = asked + (wording.choice_list(listed, self._turn_change()) if question.has_options else listed)
        ending += self._closing(question, wording)
        if not _squeezed(self._text(segment.path())).endswith(_squeezed(ending)):
            yield f"The prompt must end with {ending!r}."
        if not self._answers_by(self._next_logits(segment, self._label_tokens(question, wording)), request, wording):
            yield f"The answer is not the model's next token among {', '.join(_labels(question))}, in that order."

    def _own_words_faults(self, request: Request, readout: Readout, wording: Wording, asked: str) -> Iterator[str]:
        """An untrained model replies with a level's own words, and is read wherever those replies part."""
        assert wording.untrained
        question = request.questions[NAME]
        levels = [f'"{level}"' for level in _options(question)]
        template = wording.gap_after(self._turn_change()) + wording.untrained.level_reply
        replies = [self.vocabulary.text(template.format(name=level)) for level in levels]
        ending = "\n".join([asked, *levels]) + self._turn_change()
        log_probabilities = torch.zeros(len(replies))
        for number, reply in enumerate(replies):
            for length, token in enumerate(reply):
                rivals = sorted({other[length] for other in replies if other[:length] == reply[:length]})
                if len(rivals) == 1:
                    continue
                wanted = ending + self._text(reply[:length])
                forks = [s for s in readout.segments if _squeezed(self._text(s.path())).endswith(_squeezed(wanted))]
                if not forks:
                    yield f"A prompt must end with {wanted!r}."
                    return
                log_probabilities[number] += self._next_logits(forks[0], rivals).log_softmax(0)[rivals.index(token)]
        if not self._answers_by(log_probabilities, request, wording):
            yield f"The answer is not the model's reply among {', '.join(levels)}, in that order."

    def _next_logits(self, segment: Segment, tokens: Sequence[int]) -> Tensor:
        engine = self.served.engine
        weight, bias = engine.output_rows(tokens)
        return weight @ engine.submit(self.served.variant, [segment], lambda vectors: vectors[0][0]).result() + bias

    def _answers_by(self, logits: Tensor, request: Request, wording: Wording) -> bool:
        question, answered = request.questions[NAME], probabilities(self.served, request)
        if wording.untrained:
            logits = logits / wording.untrained.temperatures[question.type]
        error = torch.tensor([answered[outcome] for outcome in question.outcomes]) - logits.softmax(0)
        return bool(error.abs().max() < MOST_PROBABILITY_ERROR)

    def _closing(self, question: Question, wording: Wording) -> str:
        """What follows the user's message."""
        return wording.label_lead(self._turn_change()) if question.lists_outcomes else self._turn_change()

    def _turn_change(self) -> str:
        tokenizer = self.vocabulary.tokenizer
        if tokenizer.chat_template is None:
            return "\n"
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": SLOT}], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return str(chat).rpartition(SLOT)[2]

    def _label_tokens(self, question: Question, wording: Wording) -> list[int]:
        closing = self._closing(question, wording)
        gap = wording.gap_after(closing)
        if question.type == "score":
            closing, gap = closing + gap, ""
        tokens = (self.vocabulary.next_token(closing, gap + label) for label in _labels(question))
        return [token for token in tokens if token is not None]

    def _readout(self, request: Request) -> Readout:
        return render(self.served.format, request, self.served.max_tokens)[0][0]

    def _text(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False)


def _labels(question: Question) -> list[str]:
    """In the order of the question's outcomes."""
    by_type = {"noul": ["No", "Yes"], "choice": list(ascii_uppercase), "score": list(digits)}
    return by_type[question.type][: question.outcome_count]


def _options(question: Question) -> list[str]:
    """What a prompt must list. The plain questions' options have no descriptions."""
    descriptions = list(map(as_text, question.described_outcomes().values()))
    return {"noul": [], "choice": question.outcomes, "score": descriptions}[question.type]


def _set_layout(request: Request) -> list[str]:
    """The state alone, the state with its question, and each option alone."""
    question, state = request.questions[NAME], f"Text:\n{as_text(request.state)}\n"
    options = _options(question) or ["no", "yes"]
    if question.type == "score":
        options = [f"level {number} of {len(options)}: {level}" for number, level in enumerate(options, 1)]
    return [state, f"{state}\n{as_text(question.instructions)}\n", *(f"Option:\n{option}\n" for option in options)]


def _squeezed(text: str) -> str:
    """Some tokenizers add a space at the start of each piece, and some drop capitals."""
    return "".join(text.split()).casefold()
