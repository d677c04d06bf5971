"""The promise holds for every list of options that is accepted."""

import numpy as np
import pytest
from simulated import accepts, calibrator, message, predicted, question_of, reason, served

from turnout.heads.calibration.keys import listed_texts
from turnout.heads.calibration.scope import OptionList
from turnout.training.calibrating.fits import fit
from turnout.training.cases.titles import Titles

TEAMS = ["billing", "fraud", "legal", "sales", "shipping"]
TOOLS = [f"tool_{n}" for n in range(40)]


def choice(options):
    return {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(map(str, options))}


def traffic(count, draw_list, seed=0, everything=None, margin=5.0):
    """A model with no "none of these". With `everything`, the truth is any of those, whether it is listed or not."""
    rng, made = np.random.default_rng(seed), []
    for n in range(count):
        options = sorted(map(str, draw_list(rng)))
        truth = str(rng.choice(everything or options))
        logits = [3 * (rng.normal(0, 1.5) + margin * (option == truth)) for option in options]
        made.append(predicted(message(seed, n), choice(options), truth if truth in options else None, logits))
    return made


def some(options, least, most):
    return lambda rng: rng.choice(options, rng.integers(least, most + 1), replace=False)


def test_part_of_a_fixed_list_is_never_accepted():
    fitted = calibrator(traffic(600, lambda _: TEAMS))
    assert served(fitted, traffic(300, lambda _: TEAMS, seed=1))[0] > 0.85
    assert served(fitted, traffic(300, some(TEAMS, 1, 4), seed=2, everything=TEAMS))[0] == 0


def test_a_few_short_lists_do_not_ride_on_a_common_one():
    fitted = calibrator(traffic(900, lambda _: TEAMS) + traffic(40, some(TEAMS, 1, 2), seed=1, everything=TEAMS))
    assert accepts(fitted, choice(TEAMS))
    assert served(fitted, traffic(300, some(TEAMS, 1, 2), seed=2, everything=TEAMS))[0] == 0


@pytest.mark.parametrize("options", [TEAMS, TOOLS])
def test_lists_that_vary_by_state_earn_a_threshold(options):
    lists = some(options, 2, min(len(options), 12))
    fitted = calibrator(traffic(1000, lists))
    accepted, error = served(fitted, traffic(1000, lists, seed=1))
    assert accepted > 0.7 and error < 0.05
    assert reason(fitted, choice(options[:1])) == "unknown_option_list"
    assert reason(fitted, choice([*options[:3], "brand new"])) == "unknown_option"
    assert options is TEAMS or reason(fitted, choice(TOOLS[:30])) == "unknown_option_list"


def test_options_that_are_new_in_every_case_may_be_new_when_served():
    def candidates(rng):
        return [f"order {number}" for number in rng.integers(10**9, size=4)]

    fitted = calibrator(traffic(500, candidates))
    accepted, error = served(fitted, traffic(500, candidates, seed=1))
    assert accepted > 0.8 and error < 0.05
    assert "order" not in fitted.calibration.model_dump_json()


def test_short_lists_that_often_miss_the_truth_get_no_threshold_from_long_ones():
    short, long = {"draw_list": some(TOOLS, 2, 2), "everything": TOOLS[:4]}, {"draw_list": some(TOOLS, 8, 12)}
    fitted = calibrator(traffic(25, **short) + traffic(1500, **long, seed=1, margin=8))
    assert served(fitted, traffic(300, **long, seed=2, margin=8))[0] > 0.5
    assert served(fitted, traffic(300, **short, seed=3))[0] == 0


def test_one_bad_list_among_many_is_left_out_and_named():
    lists = [TOOLS[start : start + 5] for start in range(30)]
    good = traffic(1500, lambda rng: lists[rng.integers(1, 30)], margin=9)
    predictions = good + traffic(30, lambda _: lists[0], seed=1, margin=1)
    fitted = calibrator(predictions)
    assert accepts(fitted, choice(lists[5])) and not accepts(fitted, choice(lists[0]))
    assert "too many were wrong: the list 'tool_0'" in fit(predictions, 0.05, "w")[1][-1].text


def test_two_tables_with_one_name_stay_apart():
    easy, hard = traffic(150, lambda _: TEAMS, margin=12), traffic(25, lambda _: ["calm", "cross"], seed=1, margin=0)
    titles = Titles([p.case for p in easy + hard])
    assert {titles.of("q", p.question) for p in easy + hard} == {"q (billing, fraud, legal, ...)", "q (calm, cross)"}
    retitled = [
        predicted(p.case.state, choice(p.question.criteria), p.truth.label, p.outcome.logits, titles)
        for p in easy + hard
    ]
    fitted = calibrator(retitled)
    assert accepts(fitted, choice(TEAMS)) and reason(fitted, choice(["calm", "cross"])) == "too_few_labels"


def test_a_remembered_list_is_the_list_itself():
    lists = [{"b": None, "a": "x"}, {"a": "x", "b": None}, {"a": None, "b": "x"}, {"a": {"x": 1}}, {"a": "x" * 70_000}]
    for criteria in 2 * lists:
        question = question_of({"type": "choice", "criteria": criteria})
        remembered, plain = OptionList.of(question), OptionList(listed_texts(question))
        assert (remembered.texts, remembered.key, remembered.option_keys) == (plain.texts, plain.key, plain.option_keys)


def test_calls_that_recur_do_not_cost_new_calls_their_threshold():
    def calls(count, seed):
        rng, made = np.random.default_rng(seed), []
        for n in range(count):
            call = f"list {n % 20}" if n % 2 else f"select {seed} {n}"
            logit = rng.normal(0, 30 if n % 2 else 3)
            works = rng.random() < 1 / (1 + np.exp(-logit))
            question = {"type": "noul", "instructions": "Works?", "criteria": {"true": call}}
            made.append(predicted(message(seed, n), question, bool(works), [0, logit]))
        return made

    accepted, error = served(calibrator(calls(2000, seed=0)), calls(2000, seed=1)[::2])
    assert accepted > 0.3 and error < 0.05


def test_an_answer_at_less_than_even_odds_is_not_accepted_however_easy_the_task():
    fitted = calibrator(traffic(300, lambda _: TEAMS, margin=30) + traffic(3, lambda _: TEAMS, seed=1, margin=0))
    assert accepts(fitted, choice(TEAMS)) and reason(fitted, choice(TEAMS), margin=0.1) == "below_threshold"
