"""What every type of question with named outcomes must do. A new type gets these tests by adding an example."""

import numpy as np
import pytest
import torch

from turnout.heads.errors import BadRequest
from turnout.heads.formats.format import render
from turnout.heads.questions import QUESTION_TYPES, Request, parse

EXAMPLES = {
    "noul": {"instructions": "Late?", "criteria": {"true": "past its date"}},
    "choice": {"criteria": {"sales": None, "billing": "money", "true": None}},
    "score": {"criteria": ["calm", "cross", "furious", {"is": "gone"}]},
}


@pytest.fixture(params=[name for name, kind in QUESTION_TYPES.items() if kind.labels_are_outcomes])
def question(request):
    return parse(
        Request, {"state": "", "questions": {"q": {"type": request.param} | EXAMPLES[request.param]}}
    ).questions["q"]


def test_labels_and_outcomes_name_each_other(question):
    assert list(question.described_outcomes()) == question.outcomes
    assert question.outcome_count == len(question.outcomes)
    assert [question.outcome_of(question.label_of(outcome)) for outcome in question.outcomes] == question.outcomes
    assert question.outcome_of(None) is question.outcome_of("no such outcome") is None


@pytest.mark.parametrize("seed", range(5))
def test_its_answer_reads_back_as_the_same_probabilities(question, seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(question.outcome_count))
    opinion = question.read_opinion(question.answer(probabilities))
    assert list(question.shares_in(opinion).values()) == pytest.approx(probabilities)
    assert question.top_in(opinion) == question.outcomes[probabilities.argmax()]


def test_its_loss_is_least_at_the_true_probabilities(question):
    truth = torch.arange(question.outcome_count).double().softmax(0)
    logits = truth.log().requires_grad_()
    each_outcome = torch.eye(question.outcome_count, dtype=torch.float64)
    (question.loss(logits.log_softmax(0).expand_as(each_outcome), each_outcome) @ truth).backward()
    assert logits.grad.abs().max() < 1e-9


def test_a_reversal_shows_the_same_descriptions_backwards(question):
    reversal = question.in_reverse()
    assert (reversal is not None) == question.lists_outcomes
    if reversal:
        backwards, renamed = reversal
        assert [renamed[outcome] for outcome in question.outcomes] == backwards.outcomes[::-1]
        assert list(backwards.described_outcomes().values())[::-1] == list(question.described_outcomes().values())


def test_a_format_refuses_a_type_that_it_has_no_prompt_for(question, decider, monkeypatch):
    format = decider.default.format
    monkeypatch.setattr(format, "question_types", tuple(QUESTION_TYPES.keys() - {question.type}))
    with pytest.raises(BadRequest, match=f"cannot answer a {question.type} question"):
        render(format, Request(state="", questions={"q": question}), 999)
