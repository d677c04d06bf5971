"""A chat model with nothing trained: replies in the options' own words, the prior, the list encoder, temperatures."""

import gc
import json
import random
import shutil
from dataclasses import replace

import plain_replies
import pytest
import tiny
import tiny_encoders
import torch

from turnout.engine import Decider
from turnout.engine.checking.prompts import PromptReader
from turnout.engine.checking.report import Status
from turnout.engine.interface import Health, Variant
from turnout.heads.bases.files import content_digest
from turnout.heads.cases import Case
from turnout.heads.checkpoint import untrained
from turnout.heads.errors import LoadError, TurnoutError
from turnout.heads.formats.replies import ReplyTree
from turnout.heads.formats.wording import ListWeights
from turnout.heads.questions import Request
from turnout.heads.segments import Segment
from turnout.training.calibrate import calibrate

SETTINGS = {"dtype": "float32", "device": "cpu", "max_tokens": 4000, "cache_gib": 0.05}
# Some share their first word, and "card" is the beginning of others.
NAMES = sorted(["card", *(f"{one} {two}" for one in ("card", "late", "order") for two in tiny.WORDS[3:12])])
LONG_LIST = {"type": "choice", "instructions": "Which?", "criteria": {name.replace(" ", "_"): None for name in NAMES}}
SHORT_QUESTIONS = {
    "noul": {"type": "noul", "instructions": "Late?"},
    "choice": {"type": "choice", "criteria": {"billing": None, "sales": None, "shipping": None}},
    "score": {"type": "score", "criteria": ["not late", "late", "late twice"]},
}
NUMBERS = untrained.UNMEASURED.model_copy(
    update={
        "temperatures": {"noul": 2.0, "choice": 3.0, "score": 4.0},
        "weights_alone": ListWeights(reply=0.6, prior=0.2),
        "weights_with_encoder": ListWeights(reply=0.3, prior=0.25, similarity=9.0),
        # A random encoder finds all texts alike. Between these two, both sets of weights count.
        "ignored_cosine": -1.0,
        "trusted_cosine": 2.0,
    }
)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoders.save(tmp_path_factory.mktemp("models") / "encoder")


@pytest.fixture
def measured(dense, encoder, monkeypatch):
    """The tiny model, as one whose numbers ship with Turnout."""
    model = untrained.MeasuredModel("tiny", content_digest(dense / "config.json"), NUMBERS)
    monkeypatch.setattr(untrained, "MEASURED", [model])
    monkeypatch.setattr(untrained, "LIST_ENCODER", str(encoder))
    return dense


def shares(decider, state, question):
    answer = decider.decide(state, {"q": question})["answers"]["q"]
    if "noul" in answer:
        return torch.tensor([1 - answer["noul"], answer["noul"]])
    return torch.tensor(list(answer["probabilities"].values()))


@pytest.mark.parametrize("seed", range(8))
def test_a_tree_of_random_replies_matches_the_plain_path(decider, dense, seed):
    rng, end, prompt = random.Random(seed), 9, [20, 21, 22]
    replies = [[*rng.choices([5, 6, 7], k=rng.randint(0, 4)), end] for _ in range(rng.choice([1, 2, 5, 12]))]
    tree = ReplyTree(replies, decider.engine.output_rows)
    segments = tree.segments(prompt[1:], Segment(prompt[:1]))
    found = tree.log_probabilities(decider.engine.submit(Variant(), segments, torch.cat).result())
    torch.testing.assert_close(found, plain_replies.log_probabilities(tiny.stock(dense), prompt, replies))
    assert float(found.exp().sum()) == pytest.approx(1)
    assert len(segments) <= max(1, len(replies) - 1)


def test_equal_levels_get_equal_probabilities(decider):
    assert shares(decider, "late", {"type": "score", "criteria": ["same"] * 5}).tolist() == pytest.approx([0.2] * 5)
    first, other, last = shares(decider, "late", {"type": "score", "criteria": ["same", "other", "same"]})
    assert first == last != other


def test_names_that_differ_only_in_an_underscore_stay_apart(decider):
    criteria = LONG_LIST["criteria"] | {"late order": None, "late_order": None, 'a"\n"forged': None, "": None}
    answer = decider.decide("late", {"q": {"type": "choice", "criteria": criteria}})["answers"]["q"]
    assert len(set(answer["probabilities"].values())) == len(criteria)


def test_a_remembered_list_is_not_taken_for_one_that_looks_like_it(decider):
    prompt_format = decider.default.format

    def rendered(description, state):
        question = LONG_LIST | {"criteria": LONG_LIST["criteria"] | {"card": description}}
        (readout,) = prompt_format.render(Request(state=state, questions={"q": question}))
        return [segment.key for segment in readout.segments], readout.options.key

    descriptions = [None, [1], [1.0], [True], {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    asked = [(description, state) for state in ("late", tiny.words(400)) for description in descriptions]
    for arguments, from_memory in [(arguments, rendered(*arguments)) for arguments in asked]:
        prompt_format._long_lists.clear()
        assert from_memory == rendered(*arguments)


@pytest.mark.parametrize("words", [0, 5, 400])  # The last is longer than the list, and than the encoder's window.
def test_a_long_list_is_the_documented_sum_of_reply_prior_and_similarity(measured, encoder, words):
    state, plain_encoder = tiny.words(words), tiny_encoders.stock(encoder)
    with Decider(measured, **SETTINGS) as decider, torch.no_grad():
        found, served = shares(decider, state, LONG_LIST), decider.default
        replied, prior = plain_replies.of_long_list(
            tiny.stock(measured), served.format, state, "Which?", NAMES, list_first=words < 400
        )

        def vector(text):
            windows = served.list_encoder.format.texts.segments(text, "query")
            assert (len(windows) > 1) == (len(text) > 1000)
            return sum(tiny_encoders.plain_vectors(plain_encoder, window) for window in windows)

        cosines = torch.cosine_similarity(torch.cat([vector(name) for name in NAMES]), vector(state))
    trust = (cosines.max() + 1) / 3
    logits = trust * (0.3 * replied - 0.25 * prior + 9 * cosines) + (1 - trust) * (0.6 * replied - 0.2 * prior)
    torch.testing.assert_close(found, logits.softmax(0), atol=1e-4, rtol=0)
    assert served.list_encoder.engine.health() is Health.STOPPED


def test_the_encoder_counts_only_as_far_as_some_option_is_near_the_state():
    trusts = [untrained.UNMEASURED.trust_in_encoder(cosine) for cosine in (-1, 0.3, 0.4, 0.5, 1)]
    assert trusts == pytest.approx([0, 0, 0.5, 1, 1])


def test_the_prior_is_computed_once_for_a_list_whatever_is_asked_of_it(decider):
    def tokens_computed(state, instructions):
        before = decider.engine.statistics().tokens
        criteria = LONG_LIST["criteria"] | {"a list of its own": None}
        decider.decide(state, {"q": {"type": "choice", "instructions": instructions, "criteria": criteria}})
        return decider.engine.statistics().tokens - before

    first = tokens_computed("card", "Which?")
    (readout,) = decider.default.format.render(Request(state="late", questions={"q": LONG_LIST}))
    assert tokens_computed("late", "Why?") < 2 * readout.options.tokens < first


def test_a_measured_model_has_its_temperatures_wherever_it_is_kept(measured, decider, tmp_path):
    with Decider(shutil.copytree(measured, tmp_path / "copy"), **SETTINGS) as copy:
        for kind, question in SHORT_QUESTIONS.items():
            expected = (shares(decider, "late", question).log() / NUMBERS.temperatures[kind]).softmax(0)
            torch.testing.assert_close(shares(copy, "late", question), expected, atol=1e-4, rtol=0)
        assert copy.default.list_encoder.engine.statistics().tokens == 0
        assert PromptReader(copy.default).judge().status is Status.PASSED
        assert "encoder helps it with long lists" in copy.summary()


def test_an_encoder_that_is_missing_stops_the_load_and_can_be_done_without(measured, encoder, monkeypatch, tmp_path):
    monkeypatch.setattr(untrained, "LIST_ENCODER", str(tmp_path / "lost"))
    for choice in ("auto", str(measured)):  # A chat model is no encoder.
        with pytest.raises(LoadError, match="--list-encoder none"):
            Decider(measured, list_encoder=choice, **SETTINGS)
    with Decider(measured, list_encoder="none", **SETTINGS) as alone:
        replied, prior = plain_replies.of_long_list(tiny.stock(measured), alone.default.format, "x", "Which?", NAMES)
        expected = (0.6 * replied - 0.2 * prior).softmax(0)
        torch.testing.assert_close(shares(alone, "x", LONG_LIST), expected, atol=1e-4, rtol=0)


def test_a_reload_stops_the_encoder_that_it_replaces(measured):
    with Decider(measured, **SETTINGS) as decider:
        before, old_engine = shares(decider, "late", LONG_LIST), decider.default.list_encoder.engine
        decider.reload()
        gc.collect()
        torch.testing.assert_close(shares(decider, "late", LONG_LIST), before)
        gc.collect()
        assert old_engine.health() is Health.STOPPED


def test_a_request_fails_with_its_encoder_and_is_not_answered_without_it(measured):
    with Decider(measured, **SETTINGS) as decider:
        decider.default.list_encoder.close()
        with pytest.raises(TurnoutError):
            shares(decider, "late", LONG_LIST)


def test_a_calibrated_folder_keeps_its_numbers_and_its_encoder(measured, encoder, monkeypatch, tmp_path):
    labels = list(LONG_LIST["criteria"])
    cases = [
        Case(id=str(n), state=tiny.words(4, n), questions={"q": LONG_LIST}, labels={"q": labels[n]}) for n in range(12)
    ]
    calibrate(str(measured), cases, tmp_path / "calibrated", 0.5, overwrite=False, **SETTINGS)
    with Decider(measured, **SETTINGS) as stock:
        expected = shares(stock, "late", LONG_LIST)
    stored = json.loads((tmp_path / "calibrated/turnout.json").read_text())
    assert stored["wording"]["untrained"]["encoder"]["name"] == str(encoder)

    monkeypatch.setattr(untrained, "MEASURED", [replace(untrained.MEASURED[0], untrained=untrained.UNMEASURED)])
    with Decider(tmp_path / "calibrated", calibrated=False, **SETTINGS) as again:
        torch.testing.assert_close(shares(again, "late", LONG_LIST), expected)
    moved = shutil.copytree(encoder, tmp_path / "moved")
    for list_encoder, applies in (("auto", True), (str(moved), True), ("none", False)):
        with Decider(tmp_path / "calibrated", list_encoder=list_encoder, **SETTINGS) as again:
            assert again.default.calibrator.applies == applies
