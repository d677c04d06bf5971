"""Training a match head on an encoder, and what the saved decider then answers."""

import json
import random

import numpy as np
import pytest
import torch
from cross_fitting import one_run
from tickets import QUESTIONS, TEAMS, ask, make_cases, recipe, write

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.errors import BadRequest, TurnoutError
from turnout.heads.questions import parse
from turnout.training.fitting.recipe import Recipe
from turnout.training.matching import bases, ridge
from turnout.training.matching.encoding import load_encoder
from turnout.training.matching.lessons import lessons_of
from turnout.training.matching.ngram_fit import fit_ngrams
from turnout.training.matching.rows import deal_folds, rows_by_key, rows_of
from turnout.training.run import whole_model
from turnout.training.train import train

TEAM = {"team": QUESTIONS["team"]}


def case(number, state, question, label, name="q"):
    return parse(Case, {"id": number, "state": state, "questions": {name: question}, "labels": {name: label}})


def lessons_for(cases):
    [(key, rows)] = rows_by_key(rows_of(cases, deal_folds(cases, 0))).items()
    return lessons_of(key, rows)


def going_on(folder, **options):
    return Recipe(start_from=str(folder), device="cpu", dtype="float32", **options)


@pytest.fixture(scope="module")
def matched(encoder, tmp_path_factory):
    """A decider's folder, and its evaluation."""
    root = tmp_path_factory.mktemp("matched")
    cases = make_cases(150)
    return root / "mine", train(cases, root / "mine", recipe(encoder), files=[write(root / "cases.jsonl", cases)])


def test_every_label_is_learned_from_and_judged_and_150_earn_a_threshold(matched):
    folder, evaluation = matched
    figures = evaluation["slices"]["all"]
    assert figures["labels"] == 450 and figures["accuracy"] >= figures["ngrams"] > 0.95
    assert figures["accepted"] > 0.8 and evaluation["trained_on"] == 0
    with Decider(folder, dtype="float32") as decider:
        for new in make_cases(20, seed=1):
            answers = ask(decider, new)
            assert answers["team"]["choice"] == new.labels["team"]
            assert (answers["billing"]["noul"] > 0.5) == new.labels["billing"]
            assert round(answers["rank"]["score"]) == new.labels["rank"]
        assert not decider.decide("zzz qqq", TEAM)["answers"]["team"]["x_accept"]
        with pytest.raises(BadRequest, match="not trained on this question"):
            decider.decide("billing", {"q": {"type": "noul", "instructions": "not billing"}})


def test_the_order_of_options_changes_nothing_and_a_new_option_is_matched_by_its_text(matched):
    def answer(state, options):
        return decider.decide(state, {"q": TEAM["team"] | {"criteria": dict.fromkeys(options)}})["answers"]["q"]

    with Decider(matched[0], dtype="float32") as decider:
        assert answer("sales card", TEAMS) == answer("sales card", TEAMS[::-1])
        new = answer("refund refund", [*TEAMS, "refund"])
        assert (new["choice"], new["x_accept"]) == ("refund", False)
        assert answer("the order sales sales sales sales", [*TEAMS, "refund"])["choice"] == "sales"
        without, whole = (
            answer("the order sales sales sales sales", options)["x_none"] for options in (TEAMS[:2], TEAMS)
        )
        assert without > 0.5 > whole


def test_the_folder_holds_no_word_that_only_one_case_had(encoder):
    cases = make_cases(60, questions=TEAM)
    with_secret = [cases[0].model_copy(update={"state": cases[0].state + " zyxwv"}), *cases[1:]]
    plain, secret = (fit_ngrams(lessons_for(some), 0).scorer for some in (cases, with_secret))
    assert set(secret.keys) <= set(plain.keys)


def test_the_field_that_holds_the_answer_is_found_among_ones_that_mislead(encoder, tmp_path):
    def ticket(number):
        rng = random.Random(number)
        steps = [" ".join([*rng.choices(["the", "order", "card", "please"], k=5), rng.choice(TEAMS)]) for _ in range(5)]
        return case(number, {"steps": steps, "amount": rng.uniform(1, 9)}, TEAM["team"], steps[-2].split()[-1])

    test = [ticket(number) for number in range(1000, 1050)]
    evaluation = train([ticket(number) for number in range(150)], tmp_path / "out", recipe(encoder), test)
    assert evaluation["slices"]["all"]["accuracy"] > 0.95


def test_a_proposed_call_is_judged_together_with_the_state(encoder, tmp_path):
    """Neither the call nor the state alone says anything."""

    def step(number):
        tool, status = random.Random(number).choice(["cancel", "refund"]), ["packing", "shipped"][number % 2]
        question = {"type": "noul", "instructions": "works", "criteria": {"true": f"{tool} {number}"}}
        return case(number, {"status": status, "order": number}, question, (tool == "cancel") == (status == "packing"))

    evaluation = train(list(map(step, range(120))), tmp_path / "out", recipe(encoder), list(map(step, range(200, 240))))
    assert evaluation["slices"]["all"]["accuracy"] == 1


def test_options_that_no_case_listed_are_chosen_by_their_text(encoder, tmp_path):
    def request(number):
        rng = random.Random(number)
        tools = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(4)]
        question = {"type": "choice", "criteria": dict.fromkeys(tools[:3])}
        wanted = rng.choice(tools)
        return case(number, f"please {wanted} the order", question, wanted if wanted != tools[3] else None)

    test = list(map(request, range(500, 560)))
    figures = train(list(map(request, range(100))), tmp_path / "out", recipe(encoder), test)["slices"]["all"]
    assert figures["accuracy"] > 0.9 and figures["none_auroc"] > 0.95


@pytest.mark.parametrize("labels_each", [1, 40])
def test_labels_that_mean_nothing_earn_no_accuracy_and_no_threshold(encoder, tmp_path, labels_each):
    """With one label each, the right option is the only one that its own fold lacks. That must not give it away."""
    rng, options = random.Random(0), [f"option {number}" for number in range(120 // labels_each)]
    question = {"type": "choice", "criteria": dict.fromkeys(options)}
    states = (" ".join(rng.choices(["the", "order", "card", "please", *TEAMS], k=8)) for _ in range(120))
    cases = [case(number, state, question, options[number % len(options)]) for number, state in enumerate(states)]
    figures = train(cases, tmp_path / "out", recipe(encoder))["slices"]["all"]
    assert figures["accuracy"] < 1 / len(options) + 0.12 and figures["accepted"] == 0


def test_a_folds_scores_owe_nothing_to_its_own_labels_and_equal_plain_ridge_regression(monkeypatch):
    from sklearn.kernel_ridge import KernelRidge

    lessons = lessons_for(make_cases(60, questions=TEAM, noise=0.3))
    points = torch.randn(len(lessons.texts), 5, generator=torch.Generator().manual_seed(0))
    used = np.arange(len(points))

    def votes():
        return ridge.votes_by_fold(lessons, lambda some: points[some] @ points[some].T, 0.5, used)

    kept, before = lessons.folds != 3, votes()
    plain = KernelRidge(alpha=0.5).fit(points[kept], lessons.targets[kept] - lessons.targets[kept].mean(0))
    assert (points @ points.T).numpy() @ before[3] == pytest.approx(plain.predict(points), abs=1e-4)
    for shard_lessons in (ridge.SHARD_LESSONS, 25):
        monkeypatch.setattr(ridge, "SHARD_LESSONS", shard_lessons)
        before = votes()
        lessons.targets[~kept] = np.roll(lessons.targets[~kept], 1, axis=1)
        after = votes()
        assert np.array_equal(before[3], after[3]) and not np.allclose(before[4], after[4])


def test_the_tunings_own_gradient_equals_autograds():
    torch.manual_seed(0)
    points, targets, weights = torch.randn(12, 4), torch.randn(12, 3), torch.rand(12) + 0.5
    gram = (points @ points.T + torch.eye(12)).requires_grad_()
    splits = [(np.arange(8), np.arange(8, 12)), (np.arange(4, 12), np.arange(4))]
    misses = (
        (gram[out][:, kept] @ torch.linalg.solve(gram[kept][:, kept], targets[kept]) - targets[out], weights[out])
        for kept, out in splits
    )
    sum(miss.square().sum(-1) @ weight for miss, weight in misses).backward()
    _, slope = ridge._held_out_error(gram.detach(), targets, weights, splits)
    torch.testing.assert_close(slope, gram.grad, atol=1e-3, rtol=1e-3)


def test_the_encoder_is_chosen_by_language_length_and_cost():
    def tried(text, count):
        return bases.encoders_to_try({f"{text} {number}" for number in range(count)}, "cpu", quickly=True)

    english = "Where is the card that I ordered?"
    assert tried(english, 100) == [bases.SMALL.name, bases.LARGE.name]
    assert tried(english, 20_000) == [bases.SMALL.name]
    assert bases.FOR_LONG_TEXTS.name in tried(english * 50, 20)
    for foreign in ("Wo ist die Karte, die ich bestellt habe?", "我的卡在哪里"):
        assert tried(foreign, 100) == [bases.MULTILINGUAL.name]


def test_going_on_adds_an_option_from_ten_examples_and_keeps_the_old_ones(matched, tmp_path):
    question = TEAM["team"] | {"criteria": dict.fromkeys([*TEAMS, "urgent"])}
    new = [case(n, f"2 {n} the order please broken broken late late", question, "urgent", "team") for n in range(10)]
    train(new, tmp_path / "out", going_on(matched[0]))
    old = make_cases(1, seed=1)[0]
    with Decider(tmp_path / "out", dtype="float32") as decider:
        for state, asked, wanted in (
            ("1 1 the card please broken broken late late", question, "urgent"),
            (old.state, question, old.labels["team"]),
            (old.state, TEAM["team"], old.labels["team"]),
        ):
            answer = decider.decide(state, {"team": asked})["answers"]["team"]
            assert answer["choice"] == wanted and (answer["x_accept"] or wanted == "urgent")


@pytest.mark.parametrize("same_meaning", [True, False])
def test_a_new_wording_takes_over_the_old_labels_only_if_the_answers_stay(matched, tmp_path, same_meaning):
    question = {"type": "noul", "instructions": "about billing"}
    new = [
        case(each.id, each.state, question, each.labels["billing"] == same_meaning, "billing")
        for each in make_cases(12, seed=2)
    ]
    evaluation = train(new, tmp_path / "out", going_on(matched[0]))
    counts = [figures["labels"] for title, figures in evaluation["slices"].items() if "billing" in title]
    assert sorted(counts) == ([162] if same_meaning else [12, 150])


def test_going_on_without_the_earlier_cases_is_refused(encoder, tmp_path):
    cases = make_cases(30, questions=TEAM)
    train(cases, tmp_path / "first", recipe(encoder), files=[write(tmp_path / "gone.jsonl", cases)])
    (tmp_path / "gone.jsonl").unlink()
    new = make_cases(10, seed=1, questions=TEAM)
    with pytest.raises(TurnoutError, match=r"gone\.jsonl is gone"):
        train(new, tmp_path / "second", going_on(tmp_path / "first"))
    assert train(cases + new, tmp_path / "second", going_on(tmp_path / "first"))["cases"] == 40


def test_a_tuned_encoder_is_judged_only_on_cases_that_it_never_saw(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("turnout.training.on_encoder._Trial.beats", lambda *_: True)
    cases, test = make_cases(120, questions=TEAM), make_cases(30, seed=1, questions=TEAM)
    evaluation = train(cases, tmp_path / "tuned", recipe(encoder, epochs=4), files=[write(tmp_path / "c.jsonl", cases)])
    tuned_on = json.loads((tmp_path / "tuned/sources.json").read_text())["tuned_on"]
    assert evaluation["cases"] == 120 - len(tuned_on) < 30
    again = train([], tmp_path / "again", going_on(tmp_path / "tuned"), test)
    assert (tmp_path / "again/adapter_model.safetensors").exists() and again["slices"]["all"]["accuracy"] > 0.9
    assert json.loads((tmp_path / "again/sources.json").read_text())["tuned_on"] == tuned_on


def test_a_cross_fitted_threshold_holds_for_the_head_that_learned_from_every_label(encoder):
    def ticket(rng, number):
        """The more often it names its team, the likelier its label is right: from 55% to 99%."""
        team, mentions = rng.choice(TEAMS), rng.randint(1, 4)
        words = [team] * mentions + rng.choices(["the", "order", "card", "please", "late"], k=6 - mentions)
        label = team if rng.random() < (0.33, 0.7, 0.9, 0.99)[mentions - 1] else rng.choice(TEAMS)
        return case(number, " ".join(rng.sample(words, 6)), TEAM["team"], label).model_copy(update={"group": number})

    rng, loaded = random.Random(0), load_encoder(whole_model(str(encoder)), torch.device("cpu"), torch.float32)
    others = [ticket(rng, number) for number in range(500)]
    results = [one_run([ticket(rng, number) for number in range(200)], others, loaded, 0.15) for _ in range(8)]
    assert sum(result.error > 0.15 for result in results) <= 1
    assert 0.25 < np.mean([result.accepted for result in results]) < 0.8


def test_cases_whose_states_are_all_empty_give_the_commonest_answer(encoder, tmp_path):
    cases = [case(number, "", QUESTIONS["billing"], number % 5 > 0) for number in range(30)]
    cases = [each.model_copy(update={"group": each.id}) for each in cases]
    train(cases, tmp_path / "empty", recipe(encoder))
    with Decider(tmp_path / "empty", dtype="float32") as decider:
        assert ask(decider, cases[0])["q"]["noul"] > 0.5
