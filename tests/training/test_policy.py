"""`eval --policy` and `calibrate --policy`: a user's function from answers to an action."""

import json
from dataclasses import replace

import numpy as np
import pytest
from policies import MAX_ERROR, QUESTIONS, ROUTE, World, answered, calibrated, true_figures
from simulated import NO_TITLES
from tickets import make_cases, recipe, write
from typer.testing import CliRunner

from turnout.cli.main import app
from turnout.heads.calibration.calibrator import Calibrator, StateFacts
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.training.calibrating.fits import fit
from turnout.training.calibrating.guards import Guards
from turnout.training.calibrating.policy_thresholds import with_policy_thresholds
from turnout.training.cases.truth import truths
from turnout.training.judging.evaluate import Evaluation
from turnout.training.judging.paired import Comparison
from turnout.training.judging.policy import DEFER, NEEDS_A_LABEL, Policy
from turnout.training.judging.policy_figures import ONLY_ACCEPTED, judge_policy, policy_verdict
from turnout.training.judging.predictions import predict, prediction
from turnout.training.train import train


def test_calibrated_answers_do_not_add_up_but_joint_thresholds_do():
    world = World()
    calibration, _ = calibrated(world.cases(600, seed=0))
    figures = true_figures(world, calibration, count=20_000)
    coverage, error = figures["joint"]
    assert error < MAX_ERROR < figures["apart"][1] and coverage > 0.4
    thresholds = {each.name: each.threshold for each in calibration.joint.questions}
    assert thresholds["refund"] < thresholds["urgent"]  # It changes the action a third as often.

    server, promise = Calibrator(calibration, "w"), calibration.joint.promise
    served = judge_policy(ROUTE, answered(world.cases(400, seed=1), server), promise)
    assert served["slices"]["all"]["coverage"] == pytest.approx(coverage, abs=0.06)
    assert served["max_error"] == MAX_ERROR and policy_verdict(served).level != "bad"
    assert judge_policy(ROUTE, answered(World(blind_share=0.5).cases(100, seed=2), server), promise)["promise_broken"]


def test_steps_after_an_error_must_earn_their_own_thresholds_and_unread_questions_keep_theirs():
    def simulated(seed):
        after_errors = World(blind_share=0.6).cases(80, seed + 1, after_error=True)
        return World().cases(250, seed, after_error=False) + after_errors

    two_questions = Policy("mine.py:f", lambda answers: branching(answers) if answers["team"]["x_accept"] else None)
    calibration, said = calibrated(simulated(seed=0), two_questions)
    assert [each.name for each in calibration.joint.questions] == ["refund", "team"]
    assert "mine.py:f, after an error: Nothing is accepted" in said and "urgent, " in said and "team, not" not in said
    slices = judge_policy(two_questions, answered(simulated(seed=5), Calibrator(calibration, "w")), None)["slices"]
    assert slices["not after an error"]["coverage"] > 0.3 and slices["after an error"]["acted"] == 0


def test_too_few_cases_accept_nothing_and_say_what_would_do():
    calibration, said = calibrated(World().cases(50, seed=0))
    assert "Nothing is accepted" in said and "With --max-error" in said
    assert all(each.threshold is None for each in calibration.joint.questions)


def hand_made(labels, said, accept=True, **fields):
    """One case's predictions. `said` has the index of each answer's outcome."""
    questions = {name: QUESTIONS[name] for name in labels}
    case = Case(id="c", state="x", questions=questions, labels=labels, **fields)
    answers = {name: each.answer(np.eye(each.outcome_count)[said[name]]) for name, each in questions.items()}
    verdict = {} if accept is None else {"x_accept": accept}
    return [prediction(case, name, truth, answers[name] | verdict, NO_TITLES) for name, truth in truths(case).items()]


def branching(answers):
    team = answers["team"]["choice"]
    return f"refund {answers['refund']['noul'] > 0.5}" if team == "billing" else team


class Replaying:
    """An answerer with simulated logits, which answers only the questions that it is asked."""

    name = "simulated"

    def __init__(self, simulated):
        self.logits = {case.id: logits for case, logits in simulated}

    def answer(self, cases):
        for case in cases:
            state, logits = StateFacts.of(case), self.logits[case.id]
            yield {name: Calibrator().answer(name, each, state, logits[name]) for name, each in case.questions.items()}


def test_an_answer_with_no_label_defers_its_case_in_calibration_as_it_does_live():
    """Only billing's cases have a refund label. The others are easy, but their doubtful refund defers them."""
    simulated = []
    for case, logits in World().cases(600, seed=0):
        if case.labels["team"] == "billing":  # These are sure, and a tenth of them are wrong.
            is_refund = case.labels["refund"] == "true"
            says_refund = is_refund != (case.id % 10 == 0)
            labels, said = case.labels, {"team": [9.0, 0, 0], "refund": [0, 9.0] if says_refund else [9.0, 0]}
        else:
            labels, said = {"team": "sales"}, {"team": [0, 9.0, 0], "refund": [0.0, 0]}
        simulated.append(
            (case.model_copy(update={"labels": labels}), logits | {n: np.array(v) for n, v in said.items()})
        )
    cases = [case for case, _ in simulated]
    predictions, _ = predict(Replaying(simulated), cases, also_ask={"team", "refund"})
    guards, policy = Guards(cases, NO_TITLES), Policy("mine.py:branching", branching)
    plain, _ = fit(predictions, 0.07, "w", guards=guards, keep_all_guards=True)
    joint = with_policy_thresholds(plain, policy, predictions, guards)[0]

    served = judge_policy(policy, answered(simulated, Calibrator(joint, "w")), None)["slices"]
    assert (served.get(ONLY_ACCEPTED, served["all"])["error"] or 0) < 0.07


@pytest.mark.parametrize("read", [lambda answers: answers.get("refund"), lambda answers: [*answers.values()][1:]])
def test_a_policy_cannot_take_an_unlabelled_answer_for_a_missing_one(read):
    both = hand_made({"team": "sales", "refund": True}, {"team": 1, "refund": 1})
    [not_asked], [asked] = (hand_made({"team": "sales"}, {"team": 1}) for _ in range(2))
    asked = replace(asked, case=asked.case.model_copy(update={"questions": both[0].case.questions}))
    figures = judge_policy(Policy("mine.py:f", lambda answers: bool(read(answers))), [*both, not_asked, asked], None)
    assert (figures["slices"]["all"]["cases"], figures["left_out"]) == (2, 1)


def test_a_broken_policy_promise_fails_the_gate():
    predictions = hand_made({"team": "sales"}, {"team": 1})
    result = {"model": "m", "questions": {}, "policy": {"name": "mine.py:f", "promise_broken": True}}
    evaluation = Evaluation(result, predictions, set())
    [objection] = Comparison(evaluation, evaluation).figures(max_loss=1)["gate"]["objections"]
    assert objection.startswith("mine.py:f: more of its actions are wrong")


def test_figures_equal_a_count_by_hand():
    predictions = [
        *hand_made({"team": "billing", "refund": True}, {"team": 0, "refund": 1}),
        *hand_made({"team": "sales", "refund": True}, {"team": 1, "refund": 0}),  # A wrong answer that does no harm.
        *hand_made({"team": "billing", "refund": True}, {"team": 0, "refund": 0}, accept=False),
        *hand_made({"team": "sales"}, {"team": 0}, chances={"team": 0.5}),
        *hand_made({"team": "billing"}, {"team": 0}),
    ]
    figures = judge_policy(Policy("mine.py:branching", branching), predictions, None)
    assert (figures["left_out"], figures["acted_on_unaccepted"]) == (1, 1)
    assert (figures["slices"]["all"]["coverage"], figures["slices"]["all"]["error"]) == (1, 3 / 5)
    assert (figures["slices"][ONLY_ACCEPTED]["coverage"], figures["slices"][ONLY_ACCEPTED]["error"]) == (4 / 5, 2 / 4)
    wrong = {(pair["right"], pair["taken"]) for pair in figures["confusion"] if pair["right"] != pair["taken"]}
    assert wrong == {("refund True", "refund False"), ("sales", NEEDS_A_LABEL)}


def test_acting_is_wrong_where_no_option_is_right_and_groups_widen_the_interval():
    gated = Policy("mine.py:gated", lambda answers: answers["team"]["choice"] if answers["team"]["x_accept"] else None)
    [pair] = judge_policy(gated, hand_made({"team": None}, {"team": 0}), None)["confusion"]
    assert (pair["right"], pair["taken"]) == (DEFER, "billing")

    def width(groups):
        predictions = [p for n in range(80) for p in hand_made({"team": "sales"}, {"team": n % 2}, group=n % groups)]
        least, most = judge_policy(gated, predictions, None)["slices"]["all"]["error_interval"]
        return most - least

    assert width(groups=8) > 2 * width(groups=80)


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda answers: answers["teem"], "It asked for 'teem', and there are labels for 'team'"),
        (lambda answers: answers["team"]["x_accept"], "Only a calibrated decider"),
        (lambda answers: 1 / 0, "on case 'c'"),
    ],
)
def test_a_policy_that_fails_says_why(function, words):
    with pytest.raises(TurnoutError, match=words):
        judge_policy(Policy("mine.py:f", function), hand_made({"team": "sales"}, {"team": 0}, accept=None), None)


POLICY_FILE = """
def route(answers, state):
    assert isinstance(state, str)
    if answers["team"]["x_accept"] and answers["billing"]["x_accept"]:
        return "<b>" + answers["team"]["choice"] + "!" * (answers["billing"]["noul"] > 0.5)
"""


def test_the_commands(encoder, tmp_path):
    def run(*words):
        return CliRunner().invoke(
            app, [*map(str, words), "--policy", f"{tmp_path}/mine.py:route", "--dtype", "float32"]
        )

    trained = tmp_path / "trained"
    train(make_cases(40), trained, recipe(encoder))
    (tmp_path / "mine.py").write_text(POLICY_FILE)
    cases, test = (write(tmp_path / f"{seed}.jsonl", make_cases(70, seed=seed)) for seed in (5, 6))
    refused = run("calibrate", trained, cases, "-o", tmp_path / "joint", "--max-miss", "team:sales=0.1")
    assert "can have no --max-error or --max-miss" in str(refused.exception) and not (tmp_path / "joint").exists()
    written = run("calibrate", trained, cases, "-o", tmp_path / "joint", "--max-error", "0.2")
    assert "at most 20% of the actions" in written.output and "rank: " in written.output

    files = ["--json", tmp_path / "figures.json", "--html", tmp_path / "report.html"]
    printed = run("eval", tmp_path / "joint", "--cases", test, "--no-ngrams", *files).output
    figures = json.loads((tmp_path / "figures.json").read_text())[0]["policy"]
    assert figures["max_error"] == 0.2 and figures["slices"]["all"]["coverage"] > 0.5 and not figures["promise_broken"]
    assert "N-grams" not in printed and "Wrong actions (95%)" in printed and "<b>billing!" in printed
    assert "&lt;b&gt;billing!" in (tmp_path / "report.html").read_text()
