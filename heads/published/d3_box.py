"""d3's box: each edge is a distribution over 128 steps across the image, and all four are read in one pass."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.heads.errors import BadRequest
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.images import Reference, split_at_references
from turnout.heads.published.d3_settings import BoxCalibration
from turnout.heads.questions import Edges, Question, Request, box_logits
from turnout.heads.questions.edges import MIN_OVERLAP

STEPS = 128
CENTRES = (np.arange(STEPS) + 0.5) / STEPS
REPLY = "top:\nbottom:\nleft:\nright:"  # The model's turn starts so, and an edge is read at each colon.

# The confidence comes from boxes that are drawn at fixed, evenly spread quantiles, so it is the same every time.
DRAWS = 512
PHI = 1.1673039782614187  # The root of x^5 = x + 1, whose powers spread points best in four dimensions.
QUANTILES = (0.5 + np.outer(PHI ** -np.arange(1.0, 5.0), np.arange(1, DRAWS + 1))) % 1  # [4, DRAWS]


def box_request(codes: Sequence[str]) -> str:
    """What follows a box question's instructions."""
    return (
        f"\n\nBox:\nFind the target. Give its top, bottom, left and right edges, each as a code on a {STEPS}-step "
        f"scale across the image: {codes[0]} is the top or left side, {codes[STEPS - 1]} the bottom or right side."
        "\n\nReply with the edge codes."
    )


def reply_tokens(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """The tokens of `REPLY`, and which of them have its colons."""
    tokens, spans = vocabulary.text_with_spans(REPLY)
    return tokens, [number for number, (start, stop) in enumerate(spans) if ":" in REPLY[start:stop]]


def check_box_question(name: str, question: Question, request: Request) -> None:
    """It must say what to find, and in which image: the one that it refers to, or else the request's only one."""
    if not question.instructions:
        raise BadRequest(f"questions.{name[:80]}: this model needs instructions that say what to put a box around.")
    in_state = sum(isinstance(piece, Reference) for piece in split_at_references(request.state, request.assets))
    if (candidates := len(request.references_of(question)) or len(request.images) + in_state) > 1:
        raise BadRequest(
            f"questions.{name[:80]}: the box could be in any of {candidates} images. "
            "Send only one, or refer to exactly one in the instructions."
        )


def read_box(logits: Tensor, calibration: BoxCalibration | None) -> Tensor:
    """From the edges' logits, [4, STEPS], to the numbers of `box_logits`."""
    probabilities = logits.detach().double().softmax(1).numpy()
    top, bottom, left, right = (probabilities @ CENTRES).tolist()
    edges = Edges(*_in_order(top, bottom), *_in_order(left, right))
    confidence = _share_of_hits(probabilities, edges)
    if calibration:
        confidence = _calibrated(confidence, calibration)
    return torch.tensor(box_logits([edges.top, edges.bottom, edges.left, edges.right], confidence), dtype=torch.float64)


def _in_order(start: float, end: float) -> tuple[float, float]:
    """Edges that cross become one step around their midpoint. Means of `CENTRES` leave room for it."""
    if start < end:
        return start, end
    middle = (start + end) / 2
    return middle - 0.5 / STEPS, middle + 0.5 / STEPS


def _share_of_hits(probabilities: NDArray[np.float64], answer: Edges) -> float:
    """Of the boxes that are drawn from the four distributions, those that overlap the answer enough."""
    cumulative = probabilities.cumsum(1)
    steps = np.array([np.searchsorted(*each) for each in zip(cumulative, QUANTILES, strict=True)])
    top, bottom, left, right = CENTRES[steps.clip(max=STEPS - 1)]
    # A drawn box whose edges cross has nothing in common with the answer.
    common_height = (np.minimum(bottom, answer.bottom) - np.maximum(top, answer.top)).clip(0)
    common_width = (np.minimum(right, answer.right) - np.maximum(left, answer.left)).clip(0)
    common = common_height * common_width
    drawn_area = (bottom - top).clip(0) * (right - left).clip(0)
    union = drawn_area + (answer.bottom - answer.top) * (answer.right - answer.left) - common
    return float(np.mean(common / union >= MIN_OVERLAP))


def _calibrated(confidence: float, calibration: BoxCalibration) -> float:
    """Straight lines between the pairs. Of several pairs for one raw value, the first holds for that very value."""
    raw, calibrated = zip(*calibration, strict=True)
    return calibrated[raw.index(confidence)] if confidence in raw else float(np.interp(confidence, raw, calibrated))
