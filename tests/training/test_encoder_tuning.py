"""Tuning an encoder gives pooled vectors from which a new head learns more."""

import logging
import math
import random

import pytest
import tiny
import tiny_encoders
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from tickets import QUESTIONS, TEAMS, make_cases

from turnout.heads.cases import Case
from turnout.heads.formats.encoder_texts import EncoderSettings, EncoderTexts
from turnout.heads.formats.format import Format, Options, Readout
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import parse
from turnout.training.cases.truth import truths
from turnout.training.fitting import lora, stages
from turnout.training.fitting.encoder import EncoderModel
from turnout.training.fitting.encoder_examples import MIN_EXAMPLE_GROUPS, EncodedTexts, Examples
from turnout.training.fitting.encoder_learner import EncoderLearner
from turnout.training.fitting.recipe import Recipe
from turnout.training.fitting.rendered import RenderedCases
from turnout.training.fitting.splits import Splits
from turnout.training.output.workspace import Workspace

VOCABULARY = Vocabulary(tiny_encoders.tokenizer(), 512)
TEXTS = EncoderTexts(VOCABULARY, EncoderSettings(window=tiny_encoders.WINDOW))
FILLER = [word for word in tiny.WORDS if word not in TEAMS]


class PlainFormat(Format):
    """The least that tuning needs of a format."""

    max_options = 100

    def render(self, request):
        for question in request.questions.values():
            options = [TEXTS.segments(outcome, "document")[0] for outcome in question.outcomes]
            key = b"".join(option.key for option in options)
            yield Readout(question, TEXTS.segments(request.state, "query"), Options(key, options, tokens=0))


def new_model():
    return EncoderModel(tiny_encoders.model().requires_grad_(False), tiny_encoders.WINDOW)


def cases_with_one_clue(count, seed):
    """The team is named once, among random words, which drown it in a mean of frozen vectors."""
    rng, cases = random.Random(seed), []
    for number in range(count):
        team, words = rng.choice(TEAMS), rng.choices(FILLER, k=12)
        words.insert(rng.randrange(len(words)), team)
        case = {"id": number, "state": " ".join(words), "questions": {"team": QUESTIONS["team"]}}
        cases.append(parse(Case, case | {"labels": {"team": team}}))
    return cases


def tune(model, training, validation, folder, **options):
    splits = Splits(training, validation, calibration=[], test=[], made_left_out=0)
    work = Workspace(folder / "out", "test")
    work.root.mkdir(parents=True, exist_ok=True)
    run = stages.TrainingRun(splits, Recipe(**options), work, Accelerator(cpu=True))
    return stages.tune_encoder(model, PlainFormat(), VOCABULARY, run)


@torch.no_grad()
def unit_vectors(model, texts):
    return F.normalize(torch.cat(model.vectors([TEXTS.segments(text, "query")[0] for text in texts])))


def accuracy_of_nearest_example(model, training, new):
    known, asked = (unit_vectors(model, [case.state for case in cases]) for cases in (training, new))
    nearest = (asked @ known.T).argmax(1)
    return sum(training[index].labels == case.labels for index, case in zip(nearest, new, strict=True)) / len(new)


@pytest.fixture
def high_learning_rate(monkeypatch):
    """A random model must move much further than a pretrained one, and here it has few steps."""
    monkeypatch.setattr("turnout.training.fitting.encoder_learner.ADAPTER_LEARNING_RATE", 0.01)


def test_tuned_vectors_tell_apart_what_frozen_ones_do_not(tmp_path, high_learning_rate):
    model, training, new = new_model(), cases_with_one_clue(200, 0), cases_with_one_clue(100, 2)
    assert accuracy_of_nearest_example(model, training, new) < 0.7
    assert tune(model, training, cases_with_one_clue(40, 1), tmp_path) is not None
    assert accuracy_of_nearest_example(model, training, new) > 0.9


def test_options_that_change_from_case_to_case_are_learned_from_their_own_texts(tmp_path, high_learning_rate):
    def cases_with_own_options(count, seed):
        """No option comes twice. The right one names the state's team."""
        rng, cases = random.Random(seed), cases_with_one_clue(count, seed)
        for case in cases:
            options = {team: " ".join([team, *rng.sample(FILLER, 3)]) for team in TEAMS}
            question = QUESTIONS["team"] | {"criteria": dict.fromkeys(options.values())}
            asked = {"questions": {"team": question}, "labels": {"team": options[case.labels["team"]]}}
            yield parse(Case, {"id": case.id, "state": case.state} | asked)

    def accuracy_of_nearest_option(cases):
        right = 0
        for case in cases:
            options = case.questions["team"].outcomes
            vectors = unit_vectors(model, [case.state, *options])
            right += options[(vectors[1:] @ vectors[0]).argmax()] == case.labels["team"]
        return right / len(cases)

    model, new = new_model(), list(cases_with_own_options(60, 2))
    assert accuracy_of_nearest_option(new) < 0.7
    tune(model, list(cases_with_own_options(200, 0)), list(cases_with_own_options(40, 1)), tmp_path, epochs=8)
    assert accuracy_of_nearest_option(new) > 0.85


def test_an_adapter_that_does_harm_is_not_returned_and_changes_no_vector(tmp_path, high_learning_rate):
    validation = cases_with_one_clue(40, 1)
    for case in validation:
        case.labels["team"] = TEAMS[TEAMS.index(case.labels["team"]) - 1]
    model, states = new_model(), [case.state for case in validation]
    before = unit_vectors(model, states)
    assert tune(model, cases_with_one_clue(100, 0), validation, tmp_path, epochs=4) is None
    torch.testing.assert_close(unit_vectors(model, states), before)


def test_an_interrupted_run_goes_on_to_the_same_weights(tmp_path, monkeypatch, caplog, high_learning_rate):
    def tuned_vectors(folder):
        model = new_model()
        assert tune(model, make_cases(64), make_cases(20, seed=1), folder, epochs=4) is not None
        return unit_vectors(model, TEAMS)

    def interrupt_at_step_5(_learner, step, first_of_run):
        if step == 5:
            raise KeyboardInterrupt

    whole = tuned_vectors(tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lora, "SAVE_EVERY_S", -1)
        patch.setattr(EncoderLearner, "before_step", interrupt_at_step_5)
        tuned_vectors(tmp_path / "interrupted")
    with caplog.at_level(logging.INFO):
        assert torch.equal(tuned_vectors(tmp_path / "interrupted"), whole)
    assert "Resuming at step 4 of 8" in caplog.text


def test_more_cases_than_the_budget_allows_are_sampled_and_the_log_says_so(tmp_path, monkeypatch, caplog):
    model, training = new_model(), cases_with_one_clue(100, 0)
    tokens = sum(len(TEXTS.segments(case.state, "query")[0].tokens) for case in training[:20])
    monkeypatch.setitem(stages.WORK_BUDGET, "cpu", stages.MIN_ENCODER_EPOCHS * tokens * model.parameter_count(2))
    with caplog.at_level(logging.INFO):
        tune(model, training, cases_with_one_clue(10, 1), tmp_path)
    assert "tuned on 20 of the 100 training cases" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_the_votes_are_those_of_a_plain_count(seed):
    rng, cases = random.Random(seed), []
    for number in range(40):
        options = ["billing", *rng.sample(FILLER[:12], rng.randint(1, 4))]
        questions = QUESTIONS | {"team": QUESTIONS["team"] | {"criteria": dict.fromkeys(options)}}
        questions["urgent"] = {"type": "noul", "instructions": "urgent"}
        labels = {"team": rng.choice([*options, None]), "billing": rng.random() < 0.5, "urgent": rng.random() < 0.1}
        case = {"id": number, "group": str(number // 2), "state": "card", "weight": rng.choice([0.5, 1])}
        soft_labels = {"rank": {"0": 0.25, "2": 0.75}}
        cases.append(parse(Case, case | {"questions": questions, "labels": labels, "soft_labels": soft_labels}))
    data = RenderedCases(cases, PlainFormat(), VOCABULARY)
    rows = [(case, name, truth) for case in cases for name, truth in truths(case).items()]
    examples = Examples(data, 4, torch.device("cpu"))
    ballots = [examples.ballot(readout) for readout in data.readouts]
    torch.manual_seed(seed)
    states, examples.vectors = F.normalize(torch.randn(2, len(rows), 4), dim=-1)
    texts = EncodedTexts(torch.arange(len(examples.texts)), F.normalize(torch.randn(len(examples.texts), 4)))
    text_vectors = {text.key: vector for text, vector in zip(examples.texts, texts.vectors, strict=True)}
    found = examples.logits(states, ballots, texts, 3, training_rows=range(len(rows))).softmax(1)

    for row in rng.sample(range(len(rows)), 25):
        (case, name, _), cosines, votes = rows[row], (examples.vectors @ states[row]).tolist(), []
        for outcome, option in zip(case.questions[name].outcomes, data.readouts[row].options.segments, strict=True):
            voters = [
                (other, truth.shares[outcome] * other.weight * math.exp(3 * cosine))
                for (other, other_name, truth), cosine in zip(rows, cosines, strict=True)
                if other_name == name and outcome in truth.shares
            ]
            votes.append(sum(vote for other, vote in voters if other.group != case.group))
            if len({other.group for other, _ in voters}) < MIN_EXAMPLE_GROUPS:
                votes[-1] += math.exp(3 * text_vectors[option.key] @ states[row])
        assert found[row, : len(votes)].tolist() == pytest.approx([vote / sum(votes) for vote in votes], abs=1e-5)
