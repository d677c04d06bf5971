"""The parts of a check that differ for an encoder: its trials, its plain path, its texts and its answers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.engine.checking import answers
from turnout.engine.checking.questions import NAME, PLAIN_CHOICES, SENTENCES, probabilities
from turnout.engine.checking.report import Finding, Status
from turnout.engine.checking.trials import Trial, TrialWriter
from turnout.engine.encoder.backbone import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS, EncoderBackbone
from turnout.engine.encoder.engine import EncoderEngine
from turnout.engine.encoder.fused import can_fuse, fuse
from turnout.engine.encoder.products import through_modules
from turnout.engine.encoder.stock import StockStack, path_of_layers
from turnout.engine.loading import Served
from turnout.engine.models import weights
from turnout.engine.models.adapters import attach_adapters, merge
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.formats.encoder_texts import EncoderSettings, EncoderTexts, Role
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import Request
from turnout.heads.segments import Segment

LENGTHS = (3, 16, 31, 32, 33, 64, 65, 129, 257, 513, 1025)  # Those within the window are tried, and the window's own.
MOST_TRIED_TOKENS = 2049  # Stock transformers needs memory by the square of the length.
MIXED_LENGTHS = (40, 37, 33, 33, 20, 12, 11, 9, 9, 3)  # Some share a group, and are padded.
LEAST_RIGHT = 7  # Of 8. An encoder that ignores the state gets at most 4.
# Each text with its topic. The two share no word, so only an encoder that works can pair them.
TOPICS = {
    "The puppy barked at our kitten.": "pets and animals",
    "Heavy rain and thunder are forecast.": "bad weather",
    "He scored twice in the final.": "a football match",
    "Fry the onions, then add garlic.": "cooking a meal",
    "My flight to Rome leaves at noon.": "air travel",
    "The nurse gave her antibiotics.": "medical treatment",
    "She plays the violin in an orchestra.": "classical music",
    "Interest on my mortgage went up.": "bank loans",
}
LEAST_PAIRED = 6  # Chance gives 1.


class EncoderTrialWriter(TrialWriter):
    """Each of its segments is a whole sequence, between the encoder's special tokens and within its window."""

    def __init__(self, vocabulary: Vocabulary, settings: EncoderSettings) -> None:
        frame = vocabulary.own_frame()
        super().__init__(vocabulary, frame.opening)
        self._closing = frame.closing
        self._longest = min(settings.window, MOST_TRIED_TOKENS)

    def start(self, count: int) -> list[int]:
        return super().start(min(count, self._longest) - len(self._closing)) + self._closing

    def gradient_passes(self) -> list[list[Segment]]:
        return [self._texts(MIXED_LENGTHS), self._texts([65, 33])]

    def trials(self, device_type: str, two_way: bool) -> list[Trial]:
        lengths = [*(length for length in LENGTHS if length < self._longest), self._longest]
        trials = [Trial(f"a text of length {length:,}", self._texts([length])) for length in lengths]
        mixed = self._texts(MIXED_LENGTHS)
        pass_tokens = GPU_BATCH_TOKENS if device_type == "cuda" else CPU_BATCH_TOKENS
        passes_worth = pass_tokens // sum(len(segment.tokens) for segment in mixed) + 1
        return [
            *trials,
            Trial("ten texts of mixed lengths", mixed),
            Trial("cached texts beside new ones", mixed[::2] + self._texts([7, 25])),
            Trial("more texts than one pass holds", self._texts(MIXED_LENGTHS * passes_worth)),
        ]

    def _texts(self, lengths: Sequence[int]) -> list[Segment]:
        return [self.read(self.start(length), two_way=True) for length in lengths]


class PlainEncoder:
    """A `PlainPath`."""

    has_experts = False

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        assert checkpoint.base.encoder
        self.device, self.dtype = device, dtype
        self._model = model = weights.load_base(checkpoint.base, device, dtype)
        if checkpoint.adapter:
            self._model = model = merge(attach_adapters(model, {"checked": checkpoint.adapter}))
        if checkpoint.depth:
            del model.get_submodule(path_of_layers(model))[checkpoint.depth :]
            model.config.num_hidden_layers = checkpoint.depth
        self._backbone = EncoderBackbone(model, checkpoint.base.encoder.window)

    def hidden(self, segment: Segment) -> Tensor:
        tokens = torch.tensor([list(segment.tokens)], device=self.device)
        return self._model(input_ids=tokens).last_hidden_state[0].float()

    def stock_code(self) -> AbstractContextManager[None]:
        return nullcontext()  # Nothing in the model is ever replaced.

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        narrow = {weight: weight.data for weight in self._model.parameters()}
        try:
            for weight, data in narrow.items():
                weight.data = data.float()
            yield
        finally:
            for weight, data in narrow.items():
                weight.data = data

    def norm_weights(self) -> list[Tensor]:
        return [weight for name, weight in self._model.named_parameters() if "norm" in name.lower()]

    def training_vectors(self, segments: Sequence[Segment]) -> list[Tensor]:
        backbone = self._backbone
        stack = fuse(self._model, through_modules, backbone.window, backbone.layer_count) or StockStack(self._model)
        return [by_depth[0] for by_depth in backbone.vectors(stack, segments, [backbone.layer_count])]


def judge_layers(served: Served) -> Finding | None:
    """A server whose fused layers are wrong goes on without them. A check must not pass over that."""
    engine = served.engine
    assert isinstance(engine, EncoderEngine)
    if not can_fuse(weights.load_config(served.checkpoint.base)):
        return None
    stack = engine.stacks[served.variant.adapter]
    if isinstance(stack, StockStack):
        advice = "A server would be slower than it should be. Please report it."
        return Finding("Tuned path", Status.FAILED, "Its fused layers differ from transformers'.", advice)
    return Finding("Tuned path", Status.PASSED, stack.description)


def judge_texts(texts: EncoderTexts) -> Finding:
    """Holds the tokens that the encoder is shown to what its own tokenizer makes of the prompt and the text."""
    vocabulary, settings = texts.vocabulary, texts.settings
    prompts = {"query": settings.query_prompt, "document": settings.document_prompt}
    for role in get_args(Role):
        for sentence in SENTENCES:
            whole = prompts[role] + sentence
            expected = vocabulary.tokenizer(whole.lower() if settings.lower_case else whole, truncation=False).input_ids
            found = [token for segment in texts.segments(sentence, role) for token in segment.tokens]
            if len(expected) <= settings.window and found != expected:
                detail = f"{whole!r} must be the tokens {expected}, and is {found}."
                advice = "Do not rely on its answers. This is a fault in Turnout: please report it."
                return Finding("Prompt", Status.FAILED, detail, advice)
    detail = (
        f"{len(SENTENCES)} texts have their tokenizer's own tokens, as queries and as documents. "
        f"Pooling is {settings.pooling}, the window is {settings.window:,} tokens, and the prompts are "
        f"{settings.query_prompt!r} and {settings.document_prompt!r}."
    )
    return Finding("Prompt", Status.PASSED, detail)


def judge_vectors(served: Served, texts: EncoderTexts) -> Finding:
    """The head also compares words as they are spelt, so its answers may be right even if the encoder is damaged."""

    def pooled(some: Iterable[str], role: Role) -> Tensor:
        segments = [texts.segments(text, role)[0] for text in some]
        return F.normalize(served.engine.submit(served.variant, segments, torch.cat).result())

    queries, topics = pooled(TOPICS, "query"), pooled(TOPICS.values(), "document")
    paired = int(((queries @ topics.T).argmax(1) == torch.arange(len(TOPICS))).sum())
    detail = f"{paired} of {len(TOPICS)} English texts lie nearest to their own topic, with which they share no word."
    if paired >= LEAST_PAIRED:
        return Finding("Vectors", Status.PASSED, detail)
    if torch.allclose(queries, queries[0], atol=1e-5):
        return Finding(
            "Vectors", Status.FAILED, "It gives the very same vector for different texts.", answers.WRONG_MODEL
        )
    advice = "That is no fault in an encoder that was tuned, is for another language, or was not made to match texts."
    return Finding("Vectors", Status.UNPROVEN, detail, advice)


def judge_answers(served: Served) -> Finding:
    """An untrained encoder matches options against the state, so only the plain choices have known answers."""
    checkpoint = served.checkpoint
    if checkpoint.files:
        for question in served.known_questions().values():
            probabilities(served, Request(state=SENTENCES[0], questions={NAME: question}))  # An error fails the step.
        detail = "It was trained for its own questions, so none has a known answer."
        return Finding(answers.FINDING, Status.UNPROVEN, detail, answers.how_to_prove_trained(checkpoint))
    marks = answers.mark(served, PLAIN_CHOICES)
    detail = f"{marks.right} of {2 * len(PLAIN_CHOICES)} known answers to choices are right."
    if marks.right >= LEAST_RIGHT:
        return Finding(answers.FINDING, Status.PASSED, detail)
    advice = "Untrained, this encoder matches English options poorly. Run `turnout train` before you rely on it."
    return Finding(answers.FINDING, Status.UNPROVEN, detail, advice)
