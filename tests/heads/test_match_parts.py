"""How the match head reads a request, and that its vectorised comparisons equal the plain ones."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from turnout.engine import Decider
from turnout.heads.errors import BadRequest
from turnout.heads.matching import comparing
from turnout.heads.matching.comparing import FieldVectors, OptionIndex, OptionText
from turnout.heads.matching.fields import arrange, texts_by_field
from turnout.heads.matching.scorers import ExampleScorer, NGrams, nearness
from turnout.heads.matching.words import Words, spelt_out
from turnout.heads.segments import Segment


def test_an_object_is_read_by_its_fields_and_an_array_by_its_newest_items():
    state = {"task": "fix it", "steps": ["a", "b", "c", {"error": "no"}], "user": {"vip": True, "note": None}}
    assert texts_by_field(state) == {
        "state.task": "fix it",
        "state.steps": "a\nb\nc\nerror: no",
        "state.steps[-1]": "error: no",
        "state.steps[-2]": "c",
        "state.steps[-3]": "b",
        "state.user.vip": "true",
    }
    assert texts_by_field('{"a": {"b": "x"}, "a.b": "y"}') == {"state.a.b": "x", "state.a\\.b": "y"}


def test_no_text_of_a_state_is_lost_whatever_the_fields():
    rng = random.Random(0)
    words = (f"w{number}x" for number in range(10**6))

    def value(depth):
        kind = rng.random() if depth < 5 else 1
        if kind < 0.35:
            return {rng.choice(["a", "b", "a.b", "a[-1]", ""]): value(depth + 1) for _ in range(3)}
        return [value(depth + 1) for _ in range(rng.randrange(6))] if kind < 0.55 else next(words)

    for _ in range(200):
        state = value(0)
        texts = texts_by_field(state)
        fields = rng.sample(sorted(texts), rng.randrange(len(texts) + 1)) or ["state.other"]
        read = Words(" ".join(arrange(texts, "", fields)).replace("w", " w"))
        assert all(f"w{part.split('x')[0]}x" in read.text for part in repr(state).split("'w")[1:])


def test_near_numbers_share_n_grams_and_far_ones_do_not():
    def shared(one, other):
        return len(np.intersect1d(*(NGrams.of([Words(text)], False).keys for text in (one, other))))

    assert shared("1200.5", "1250") > shared("1200.5", "3.25") + 2
    assert spelt_out("cards.reportLost_v2") == "cards report Lost v2"


@pytest.mark.parametrize("seed", range(5))
def test_matches_equal_a_plain_loop_over_the_options(seed, monkeypatch):
    monkeypatch.setattr(comparing, "TOKENS_AT_ONCE", 3)
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def windows(with_tokens):
        return [
            Segment([1] * 5, reads=[(0, 1)] * (rng.randint(2, 5) if with_tokens else 1))
            for _ in range(rng.randint(1, 3))
        ]

    options = [OptionText(name, f"{name}: card", windows(False), windows(True)) for name in ("lost", "refunds", "x")]
    index = OptionIndex(options)
    reads = {segment: F.normalize(torch.randn(len(segment.reads), 8), dim=-1) for segment in index.segments}
    state = FieldVectors.of([torch.randn(6, 8), torch.randn(3, 8)])
    found = index.matches(torch.cat(list(reads.values())), [state], [Words("Refunded my card")], by_token=True)
    pooled, tokens = torch.from_numpy(state.pooled), torch.from_numpy(state.tokens)
    for option, row in zip(options, found, strict=True):
        cosines = tokens @ torch.cat([reads[segment][1:] for segment in option.whole_segments]).T
        plain = [
            max(reads[segment][0] @ pooled for segment in option.whole_segments),
            max(reads[segment][0] @ pooled for segment in option.name_segments),
            cosines.amax(1).mean(),
            cosines.amax(0).mean(),
        ]
        assert row[:4] == pytest.approx(np.array(plain) * comparing.COSINE_SCALE, abs=1e-4)
    assert found[:, 5].tolist() == pytest.approx([0, comparing.OVERLAP_SCALE, 0])


@pytest.mark.parametrize("seed", range(3))
def test_the_examples_scores_equal_the_kernel_that_they_were_fitted_with(seed):
    torch.manual_seed(seed)
    points, votes = torch.randn(300, 50) / 5, torch.randn(300, 7) / 10
    points[0] = 0
    half_squares = points.square().sum(-1) / 2
    scorer = ExampleScorer(points.numpy(), half_squares.numpy(), votes.numpy())
    plain = (nearness(points[:5], half_squares[:5], points, half_squares) @ votes).numpy()
    for tried, tolerance in ((scorer, 1e-5), (scorer.in_int8(), 1e-2)):
        found = [tried.scores(scorer.points[number], scorer.half_squares[number]) for number in range(5)]
        assert np.array(found) == pytest.approx(plain, abs=tolerance)


def test_options_are_read_once_whichever_lists_they_come_in(encoder):
    def ask(decider, names):
        question = {"type": "choice", "criteria": {name: f"about {name}" for name in names}}
        return decider.decide("my card", {"q": question})["answers"]["q"]["probabilities"]

    with Decider(encoder, dtype="float32") as decider:
        ask(decider, ["billing", "card", "sales"])
        ask(decider, ["order", "shipping"])
        tokens = decider.statistics().tokens
        remembered = ask(decider, ["shipping", "card", "order"])
        assert decider.statistics().tokens == tokens
    with Decider(encoder, dtype="float32") as decider:
        assert remembered == pytest.approx(ask(decider, ["shipping", "card", "order"]), abs=1e-4)


def test_an_untrained_encoder_matches_options_and_refuses_the_rest(encoder):
    team = {"type": "choice", "criteria": dict.fromkeys(["billing", "shipping", "sales"])}
    with Decider(encoder, dtype="float32") as decider:
        # The word that settles it lies past the encoder's window, and in a field.
        state = {"history": "the order " * 60, "newest": "shipping"}
        assert decider.decide(state, {"q": team})["answers"]["q"]["choice"] == "shipping"
        with pytest.raises(BadRequest, match="turnout train"):
            decider.decide("billing", {"q": {"type": "noul", "instructions": "billing"}})
