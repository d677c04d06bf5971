"""Choosing among options that are made for their state, by how the state mentions them."""

import random

import numpy as np
import pytest
import torch
from tickets import ask, recipe

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.matching.amounts import amounts_of_state
from turnout.heads.matching.mention_scorer import HIDDEN_UNITS, OUTPUT_WEIGHTS, STATE_SCALE, FeatureRows
from turnout.heads.matching.mentions import Features
from turnout.heads.questions import parse
from turnout.training.matching import mention_fit, question_fit
from turnout.training.train import train


def errand(seed, as_text=False):
    """The right thing to fetch is on the list and not in the bag. No thing's name ever comes again."""
    rng = random.Random(seed)
    wanted, held, other = ("".join(rng.choices("bcdfghklm", k=7)) for _ in range(3))
    state = {"list": f"Please bring {' and '.join(rng.sample([wanted, held], 2))}.", "bag": f"You have {held}."}
    options = [f"{verb} {thing}" for verb in ("fetch", "drop") for thing in (wanted, held, other)]
    question = {"type": "choice", "instructions": "what next", "criteria": dict.fromkeys(rng.sample(options, 6))}
    if as_text:
        state = "\n".join(f"{name.title()}:\n{text}" for name, text in state.items())
    return parse(Case, {"id": seed, "state": state, "questions": {"q": question}, "labels": {"q": f"fetch {wanted}"}})


@pytest.mark.parametrize("as_text", [False, True])
def test_a_rule_about_two_fields_is_learned_and_holds_for_options_that_are_all_new(encoder, tmp_path, as_text):
    evaluation = train([errand(seed, as_text) for seed in range(100)], tmp_path / "errands", recipe(encoder))
    assert evaluation["slices"]["all"]["ngrams"] < 0.5 < 0.95 < evaluation["slices"]["all"]["accuracy"]
    with Decider(tmp_path / "errands", dtype="float32") as decider:
        for new in (errand(seed, as_text) for seed in range(1000, 1020)):
            assert ask(decider, new)["q"]["choice"] == new.labels["q"]
        assert all(part.layout.mentions_only for part in decider.default.format.parts.values())


def test_mentions_are_blended_with_the_other_evidence_where_that_helps(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(question_fit, "LEAST_GAIN_OVER_MENTIONS", -1)
    train([errand(seed) for seed in range(60)], tmp_path / "errands", recipe(encoder))
    with Decider(tmp_path / "errands", dtype="float32") as decider:
        assert all(part.scorers and part.mentions for part in decider.default.format.parts.values())
        assert (
            sum(ask(decider, errand(seed))["q"]["choice"] == errand(seed).labels["q"] for seed in range(900, 920)) > 17
        )


def heading(seed):
    """Fixed options, and a rule about two numbers."""
    here, goal = random.Random(seed).choices(range(-500, 500), k=2)
    question = {"type": "choice", "instructions": "which way", "criteria": dict.fromkeys(["east", "west"])}
    case = {"id": seed, "group": str(seed // 4), "state": f"at {here}, goal {goal}", "questions": {"q": question}}
    return parse(Case, case | {"labels": {"q": "east" if goal > here else "west"}})


def assignment(seed):
    """The options are new ids. The right one knows the topic, and has the fewest tickets of those who do."""
    rng = random.Random(seed)
    topics, loads = rng.sample(["billing", "network"], 2) * 2, rng.sample(range(900), 4)
    ids = [f"u{number}" for number in rng.sample(range(10**6), 4)]
    staff = {name: f"knows {topic}, has {load} tickets" for name, topic, load in zip(ids, topics, loads, strict=True)}
    question = {"type": "choice", "instructions": "who", "criteria": staff}
    case = {"id": seed, "state": {"topic": topics[0], "ticket": f"t{seed}"}, "questions": {"q": question}}
    return parse(Case, case | {"labels": {"q": ids[0] if loads[0] < loads[2] else ids[2]}})


@pytest.mark.parametrize("make_case", [heading, assignment])
def test_a_rule_that_compares_numbers_is_learned(encoder, tmp_path, make_case):
    evaluation = train([make_case(seed) for seed in range(100)], tmp_path / "numbers", recipe(encoder))
    assert evaluation["slices"]["all"]["ngrams"] < 0.85 < 0.95 < evaluation["slices"]["all"]["accuracy"]


def test_amounts_are_read_as_they_are_written_and_ids_are_not():
    read = amounts_of_state(["at (3, -4), u4417 of A-17 owes $1,200.50 for 22mm and 1e-05 s", "1 " * 14])
    assert [(amount.value, amount.unit) for amount in read] == [
        (1e-5, "s"),
        (3, ""),
        (-4, ""),
        (22, "mm"),
        (1200.5, "for"),
    ]


def each_options(features):
    return [set(own.tolist()) for own in np.split(features.of_options, features.counts.cumsum()[:-1])]


def test_in_one_text_a_word_under_another_heading_counts_as_one_in_another_field_does():
    def features(visited):
        return each_options(Features.of([f"To the north is the pantry.\nVisited: {visited}", ""], ["move north"]))[0]

    assert features("cellar") == features("garden") < features("pantry")


@pytest.mark.parametrize("seed", range(20))
def test_an_options_features_depend_on_the_other_options_only_by_their_numbers_and_never_on_their_order(seed):
    rng, words = random.Random(seed), ["take", "red", "apple", "to", "7", "箱", "?", "Bag:", "\n", ". ", "\ud800"]
    fields = [" ".join(rng.choices(words, k=rng.choice([0, 5, 300]))) for _ in range(3)]
    options = [" ".join(rng.choices(words, k=rng.randint(0, 20))) for _ in range(6)]
    together = each_options(Features.of(fields, options))
    assert each_options(Features.of(fields, options[::-1])) == together[::-1] and all(together)
    for option, features in zip(options, together, strict=True):
        assert "7" in option or each_options(Features.of(fields, [option])) == [features]


def test_the_gradient_that_is_worked_out_by_hand_is_autograds():
    rng = np.random.default_rng(0)
    table = 0.1 * rng.standard_normal((40, 1 + HIDDEN_UNITS), np.float32)
    batch = []
    for options in (2, 5, 3):
        counts = rng.integers(0, 6, options)  # An option may have no feature that is known.
        rows = FeatureRows(rng.choice(40, 7).astype(np.int32), rng.choice(40, counts.sum()).astype(np.int32), counts)
        batch.append(mention_fit._Example(rows, 2 * rng.dirichlet(np.ones(options)).astype(np.float32)))
    weights = torch.tensor(table, requires_grad=True)
    for example in batch:
        own = torch.from_numpy(example.features.of_options).split(example.features.counts.tolist())
        sums = torch.stack([weights[rows].sum(0) for rows in own]) + STATE_SCALE * weights[
            example.features.of_state
        ].sum(0)
        logits = sums[:, 0] + sums[:, 1:].relu() @ torch.from_numpy(OUTPUT_WEIGHTS)
        (-torch.from_numpy(example.truth) @ logits.log_softmax(0)).backward()
    rows, slopes = mention_fit._gradient(table, batch, rng, dropout=0)
    by_hand = np.zeros_like(table)
    by_hand[rows] = slopes
    np.testing.assert_allclose(by_hand, weights.grad.numpy(), atol=1e-5)


def claim(seed):
    rng = random.Random(seed)
    amount, limit = rng.sample(range(10, 900), 2)
    state = {"amount": amount, "limit": limit, "note": rng.choice(["the card", "the order"])}
    questions = {"over": {"type": "noul", "instructions": "late"}}
    return parse(Case, {"id": seed, "state": state, "questions": questions, "labels": {"over": amount > limit}})


def test_a_yes_or_no_that_turns_on_which_number_is_greater_is_learned(encoder, tmp_path):
    evaluation = train([claim(seed) for seed in range(120)], tmp_path / "claims", recipe(encoder))
    assert evaluation["slices"]["all"]["ngrams"] < 0.95 < evaluation["slices"]["all"]["accuracy"]
    with Decider(tmp_path / "claims", dtype="float32") as decider:
        for new in map(claim, range(1000, 1030)):
            assert (ask(decider, new)["over"]["noul"] > 0.5) == new.labels["over"]
