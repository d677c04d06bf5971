"""Trials of a real decider, and the bound behind their promise."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import checkpoints
import numpy as np
import pytest
import tiny_encoders
import toy_tasks
from consoles import console_of
from PIL import Image
from scipy.stats import multinomial
from tickets import recipe
from trial_bound import WORLDS, simulate
from upstreams import scripted

from turnout.engine import Decider
from turnout.heads.calibration.calibrator import Calibration, Calibrator, QuestionFit, StateFacts, ThresholdFit
from turnout.heads.calibration.joint import JointPromise, JointThreshold, JointThresholds, TriedForms
from turnout.heads.calibration.keys import question_key
from turnout.heads.calibration.question_set import QuestionSet
from turnout.heads.calibration.scope import OptionList, Scope
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Choice, Request, parse
from turnout.training.cases.truth import read_labelled
from turnout.training.live.episodes import top_labels
from turnout.training.live.gates import Reading, candidates_for
from turnout.training.live.loss_bound import PairedOutcomes, seeds_needed, split_seeds
from turnout.training.live.options import PlayOptions
from turnout.training.live.report import as_lines
from turnout.training.live.rollout import rollout
from turnout.training.live.trial import trial
from turnout.training.train import train

OPTIONS = PlayOptions(workers=2)


@pytest.fixture(scope="module")
def home(encoder, tmp_path_factory):
    """The current folder. It has the tasks, and `decider`, which learned from the seeds up to 40."""
    root = tmp_path_factory.mktemp("trials")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOY_NOTES", str(root))
        patch.chdir(root)
        shutil.copy(toy_tasks.__file__, "tasks.py")
        rollout("tasks.py:Maze", range(40), "cases.jsonl", options=OPTIONS)
        train(read_labelled([Path("cases.jsonl")]), root / "decider", recipe(encoder))
        yield root


def run(seeds, task="Maze", model="decider", **options):
    return trial(f"tasks.py:{task}", model, seeds, options=OPTIONS, dtype="float32", **{"max_loss": 0.1} | options)


@pytest.fixture(scope="module")
def result(home):
    return run([*range(35, 40), *range(1000, 1060)], output="gated", keep_for_teacher=["last:yes"])


def play_plainly(decider, seed, task_class=toy_tasks.Maze):
    """As an agent would. Returns whether it succeeded, and each step's answers."""
    task, replies = task_class(), []
    (request, _), has_ended = task.reset(seed), False
    while not has_ended:
        replies.append(answers := decider.decide(**request)["answers"])
        is_taken = all(answer["x_accept"] for answer in answers.values())
        labels = top_labels(parse(Request, request), answers) if is_taken else task.teacher()
        request, _, has_ended, _, info = task.step(labels)
    return info["is_success"], replies


def test_a_trial_finds_the_threshold_between_the_signs_and_the_fog(result):
    assert result.trained_on_seeds == list(range(35, 40))
    assert sorted(result.choosing_seeds + result.measured_seeds) == list(range(1000, 1060))
    assert result.teacher.success == 1 and result.alone.success < 0.9 and result.alone.share_taken == 1
    # A quarter of the steps are kept for the teacher, and a tenth are in fog.
    assert result.chosen.loss_bound <= 0.1 and 0.55 < result.chosen.share_taken < 0.75
    assert result.ungated_questions == ["mood"]
    mistakes = result.failures[-1].first_mistakes
    assert [mistake.seed for mistake in mistakes] == result.alone.lost_seeds
    assert {mistake.question for mistake in mistakes} == {"way"}


def test_the_written_decider_serves_just_the_gate_that_was_tried(result):
    with Decider("gated", dtype="float32") as decider:
        played = {seed: play_plainly(decider, seed) for seed in result.measured_seeds}
        request, _ = toy_tasks.Maze().reset(1)
        strange = decider.decide({"sign": "zzz qqq", "place": "xxx"}, request["questions"])["answers"]
    steps = [answers for _, replies in played.values() for answers in replies]
    accepted = [{answer["x_accept"] for answer in answers.values()} for answers in steps]
    assert all(len(verdicts) == 1 for verdicts in accepted)
    assert (len(steps), accepted.count({False})) == (result.chosen.steps, result.chosen.teacher_calls)
    assert [seed for seed, (succeeded, _) in played.items() if not succeeded] == result.chosen.lost_seeds
    last = steps[-1]
    assert (last["last"]["x_reason"], last["mood"]["x_reason"]) == ("kept_for_teacher", "other_answer_deferred")
    assert strange["way"]["x_reason"] == "unfamiliar_state"


def test_its_card_and_console_give_the_trials_promise_and_audits_suspend_nothing(result):
    assert result.promise in Path("gated/README.md").read_text() and "at most 10 points" in result.promise
    assert json.loads(Path("gated/trial.json").read_text())["chosen"]["share_taken"] == result.chosen.share_taken
    assert "Chosen" in "".join(ElementTree.parse("gated/trial.svg").getroot().itertext())

    def contrary(asked):
        return {"model": "jev", "answers": {"last": {"type": "noul", "noul": 0.99}}, "usage": {"input_tokens": 1}}

    question = {"last": toy_tasks.Maze().reset(1)[0]["questions"]["last"]}
    with (
        Decider("gated", dtype="float32") as decider,
        scripted(200, contrary) as (upstream, _),
        console_of(decider, upstream=upstream, upstream_mode="fallback", audit_share=1, record=Path("r.db")) as console,
    ):
        for _ in range(25):
            assert console.ask({"sign": "cold ice snow", "place": "a long road"}, question)["last"]["x_accept"]
        card = console.question("last")
    assert card["status"] == "ready" and card["allowed_disagreement"] is None
    assert card["disagreed_when_accepted"]["count"] > 15 and card["promises"][0].startswith(result.promise)


def test_trying_the_written_decider_as_it_is_repeats_the_figures_with_no_new_call(result):
    again = run(result.measured_seeds, model="gated", as_is=True)
    assert again.teacher_calls_made == 0 and again.chosen is None and not again.candidates
    assert (again.present.teacher_calls, again.present.lost_seeds) == (
        result.chosen.teacher_calls,
        result.chosen.lost_seeds,
    )


def test_broken_episodes_never_flatter_the_decider_and_too_few_seeds_promise_nothing(home):
    found = run(range(1000, 1008), task="FragileMaze")
    assert list(found.broken_for_teacher) == [1003] and 1003 not in found.measured_seeds
    assert found.alone.lost_seeds == list(found.alone.broken) != [] and found.teacher.success == 1
    assert found.chosen is None and "there are too few seeds" in "\n".join(as_lines(found))


def test_a_decider_in_control_of_a_rollout_meets_the_states_after_its_mistakes(home):
    rollout("tasks.py:Maze", range(5), "own.jsonl", model="decider", options=OPTIONS, dtype="float32")
    cases = read_labelled([Path("own.jsonl")])
    assert all("decider_in_control" in case.tags and len(case.labels) == 3 for case in cases)
    after = [case for case in cases if "post_error" in case.tags]
    assert after and all("after_own_mistake" in case.tags and not case.id.endswith("/0") for case in after)


def test_what_cannot_give_a_promise_is_refused(home):
    refusals = [
        ({"seeds": range(1000, 1020), "output": "no"}, "takes 39 seeds if none is lost"),
        ({"seeds": range(20)}, "trained on all of these seeds"),
        ({"seeds": range(1000, 1003), "keep_for_teacher": ["way:up"]}, "never had the outcome 'up'"),
    ]
    for arguments, message in refusals:
        with pytest.raises(TurnoutError, match=message):
            run(**arguments)
    assert not Path("no").exists()


def test_a_fixed_list_of_options_stays_fixed_and_one_that_varies_may_be_new():
    def asked(*options):
        return Choice(type="choice", criteria=dict.fromkeys(options))

    fixed = TriedForms.of([(seed, asked("a", "b", "c")) for seed in range(9)])
    varying = TriedForms.of([(seed, asked("a", f"take {seed}")) for seed in range(9)])
    new, shorter = OptionList.of(asked("a", "z")), OptionList.of(asked("a", "b"))
    assert not fixed.has_options(new) and fixed.has_options(shorter) and not fixed.has_list(shorter)
    assert varying.has_options(new) and varying.has_list(new)


def test_no_candidate_goes_under_what_was_seen_or_under_even_odds_unless_those_are_common():
    def most_generous(certainties, max_loss=0.03):
        readings = [Reading(objection=None, certainties={"q": each}) for each in certainties]
        return candidates_for(readings, frozenset(), max_loss)[-1].threshold

    assert 0.88 < most_generous(np.linspace(0.9, 1, 50)) < 0.9
    rarely_doubtful = [0.2, *np.linspace(0.9, 1, 50)]
    assert most_generous(rarely_doubtful) == 0.5 and 0.15 < most_generous(rarely_doubtful, max_loss=0.2) < 0.2
    assert 0.15 < most_generous(np.linspace(0.2, 1, 50)) < 0.2


def test_a_model_that_was_never_calibrated_gets_a_folder_of_its_own(home, dense):
    found = run(range(2000, 2014), task="Walk", model=dense, max_loss=0.6, output="stock")
    assert found.present is None and found.chosen.share_taken == 1
    with Decider("stock", dtype="float32") as decider:
        answers = decider.decide(**toy_tasks.Walk().reset(0)[0])["answers"]
    assert all(answer["x_accept"] for answer in answers.values())


def test_where_questions_sway_each_other_only_the_set_that_was_tried_is_accepted(home, tmp_path):
    checkpoints.intern_decision(tmp_path)
    run(range(2000, 2014), task="Walk", model=tmp_path, max_loss=0.6, output="swayed")
    questions = toy_tasks.Walk().reset(0)[0]["questions"]
    with Decider("swayed", dtype="float32") as decider:

        def reason(*names):
            return decider.decide("a road", {name: questions[name] for name in names})["answers"]["move"].get(
                "x_reason"
            )

        assert reason("move", "rest") is None
        assert reason("move") == reason("rest", "move") == "unknown_question_set"


def test_a_policys_threshold_too_holds_only_for_the_set_of_questions_that_it_was_fitted_among():
    questions = parse(Request, toy_tasks.Walk().reset(0)[0]).questions
    rest = questions["rest"]
    fit = QuestionFit(
        name="rest",
        key=question_key(rest),
        scope=Scope(lists=frozenset([OptionList.of(rest).key]), options=frozenset()),
        ordinary=ThresholdFit(temperature=1, threshold=None, labels=0),
        post_error=None,
        asked_in=QuestionSet.of(questions),
    )
    joint = JointThresholds(
        promise=JointPromise(kind="policy", subject="policy.py:act", limit=0.05, samples=100),
        questions=[JointThreshold(name="rest", threshold=0, threshold_after_error=0)],
    )
    calibrator = Calibrator(Calibration(weights="", max_error=0.05, temperatures={}, questions=[fit], joint=joint))
    together, alone = (
        calibrator.answer("rest", rest, StateFacts("a road", asked), np.array([0.0, 3.0]))
        for asked in (questions, {"rest": rest})
    )
    assert together["x_accept"] and alone["x_reason"] == "unknown_question_set"


def assert_serves_as_tried(found, task, **settings):
    with Decider(found.output, **settings) as decider:
        played = [play_plainly(decider, seed, task) for seed in found.measured_seeds]
        assert decider.default.quantisation == found.quantisation
    taken = [all(answer["x_accept"] for answer in answers.values()) for _, replies in played for answers in replies]
    assert (len(taken), taken.count(False)) == (found.chosen.steps, found.chosen.teacher_calls) and any(taken)


def test_a_decider_that_was_tried_in_int8_is_served_in_int8_and_in_nothing_else(home, tmp_path):
    base = tiny_encoders.save(tmp_path, hidden_size=128, initializer_range=0.05)
    train(read_labelled([Path("cases.jsonl")]), home / "wide", recipe(base, dtype="auto", quantize="none"))
    settings = {"options": OPTIONS, "device": "cpu", "quantize": "int8"}
    found = trial("tasks.py:Maze", "wide", range(1000, 1030), max_loss=0.3, output="in_int8", **settings)
    assert found.quantisation == "int8" and "It was tried in int8" in "\n".join(as_lines(found))
    assert_serves_as_tried(found, toy_tasks.Maze, device="cpu")
    with Decider("in_int8", device="cpu", quantize="none") as decider:
        assert decider.decide(**toy_tasks.Maze().reset(0)[0])["answers"]["way"]["x_reason"] == "stale_calibration"


def test_a_task_with_images_and_boxes_gets_a_gate_that_guards_its_images(home, box_decider):
    model = box_decider.default.checkpoint.source.path
    found = run(range(2000, 2014), task="Pointing", model=model, max_loss=0.6, output="pointing")
    assert_serves_as_tried(found, toy_tasks.Pointing, dtype="float32")
    request = toy_tasks.Pointing().reset(0)[0] | {"assets": {"<view>": Image.new("RGB", (32, 32), "blue")}}
    with Decider("pointing", dtype="float32") as decider:
        assert decider.decide(**request)["answers"]["where"]["x_reason"] == "unfamiliar_state"


def test_the_chance_of_confirming_a_loss_at_the_limit_is_at_most_5_percent():
    """Summed over every outcome, and so exact."""
    seeds, limit = 30, 0.15
    outcomes = [(lost, gained, seeds - lost - gained) for lost in range(16) for gained in range(seeds + 1 - lost)]
    passing = [each for each in outcomes if PairedOutcomes(seeds, *each[:2]).confirms(limit)]
    chances = [
        multinomial.pmf(passing, seeds, [gain + limit, gain, 1 - 2 * gain - limit]).sum()
        for gain in np.linspace(0, 0.42, 43)
    ]
    assert 0.04 < max(chances) <= 0.05


def test_simulated_trials_break_their_promise_in_at_most_5_percent():
    for world in ("all just over the limit", "rising from 0 to 9%"):
        for luck in (0, 0.01):
            assert simulate(WORLDS[world], luck, seeds=200, trials=2000)[0] <= 0.055
    assert simulate(WORLDS["all at 0.5%"], 0, seeds=200, trials=500)[1] > 0.75


def test_seeds_are_split_so_that_choosing_costs_no_allowed_loss():
    assert [seeds_needed(0.03, lost) for lost in range(3)] == [109, 174, 232]
    assert split_seeds(list(range(108)), 0.03) is None
    choosing, confirming = split_seeds(list(range(200)), 0.03)
    assert sorted(choosing + confirming) == list(range(200)) and len(confirming) == 157
    assert PairedOutcomes(157, 1).upper_bound(0.03) <= 0.03 < PairedOutcomes(157, 2).upper_bound(0.03)
