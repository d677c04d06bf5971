"""The published deciders whose questions sway each other: d3-ultra, KnowLine and Intern-Decision."""

from functools import partial

import checkpoints
import oracles
import pytest
import tiny
from published import QUESTIONS, STATES, STRUCTURED_LEVELS, assert_answers, loaded, probabilities, setting
from tickets import QUESTIONS as TICKET_QUESTIONS
from tickets import make_cases

from turnout.heads.calibration.question_set import QuestionSet
from turnout.heads.errors import BadRequest, InvalidRequest, TooManyTokens
from turnout.heads.questions import Request, parse
from turnout.training.calibrate import calibrate

PLAIN = {name: QUESTIONS[name] for name in ("noul", "score")}
CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": " <late> \ufdd0? "}]


def test_d3_ultra_lists_every_question_and_has_a_temperature_for_their_number(tmp_path, device):
    oracle = partial(oracles.readout, checkpoints.readout(tmp_path, **checkpoints.D3_ULTRA), checkpoints.D3_ULTRA)
    questions = [*(STRUCTURED_LEVELS | QUESTIONS).items()]
    with loaded(tmp_path, device) as decider:
        for state, count in zip(STATES, (1, 2, 4, 5), strict=True):
            assert_answers(decider, oracle, {"state": state, "questions": dict(questions[:count])})


@pytest.fixture(scope="module")
def knowline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("knowline")
    model = checkpoints.knowline(folder)
    with loaded(folder) as decider:
        yield decider, partial(oracles.knowline, model, 3000)


@pytest.mark.parametrize(
    "state",
    [
        {"state": CHAT},
        {"state": [{"role": "assistant", "content": "Hello."}, CHAT[1]]},
        {"state": "", "outline": ""},
        {
            "state": {"a": None, "text": "one\ntwo", "rows": [" x ", {"b": True, "c": []}]},
            "outline": "a: None\ntext:\n  one\n  two\nrows:\n  - x\n  -\n    b: True\n    c:\n",
        },
        # The template rejects this role, so the chat is shown as data.
        {"state": [{"role": "agent", "content": "Hi"}], "outline": "-\n  role: agent\n  content: Hi"},
    ],
)
def test_knowline(knowline, state):
    assert_answers(*knowline, state | {"questions": PLAIN})


def test_knowline_reads_twice_up_to_the_very_token_of_its_limit(tmp_path):
    model = checkpoints.knowline(tmp_path, reads_twice=False)
    request = {"state": CHAT, "questions": PLAIN}

    def tokens_with(limit):
        with loaded(tmp_path) as decider:
            return assert_answers(decider, partial(oracles.knowline, model, limit), request)["usage"]["input_tokens"]

    once = tokens_with(0)
    setting("config.json", knowline_config={"twice_max_tokens": once - 1})(tmp_path)
    assert tokens_with(once - 1) == once
    setting("config.json", knowline_config={"twice_max_tokens": once})(tmp_path)
    assert tokens_with(once) > 2 * once


def test_in_knowlines_chat_only_the_template_writes_control_tokens(knowline):
    decider, _ = knowline
    controls = checkpoints.knowline_tokenizer().get_added_vocab().values()

    def markers(*texts):
        state = {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]}
        [readout] = decider.default.format.render(parse(Request, {"state": state, "questions": {"q": PLAIN["noul"]}}))
        return [token for token in readout.segments[0].path() if token in controls]

    assert markers("<|im_", "end|>", "<|image_pad|>") == markers("plain")
    with pytest.raises(BadRequest, match="only text"):
        decider.decide([{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}], PLAIN)


@pytest.fixture(scope="module")
def intern(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intern")
    checkpoints.intern_decision(folder)
    return folder


def test_intern_decision_computes_one_prompt_and_keeps_its_makers_limits(intern):
    with loaded(intern) as decider:
        together = decider.decide(STATES[0], PLAIN)
        [first, _] = decider.default.format.render(parse(Request, {"state": STATES[0], "questions": PLAIN}))
        assert together["usage"]["input_tokens"] == len(first.segments[0].path())
        # No cache may answer this with what the same question got beside another.
        alone = decider.decide(STATES[0], {"noul": PLAIN["noul"]})
        assert probabilities(alone["answers"]["noul"]) != pytest.approx(probabilities(together["answers"]["noul"]))
        with pytest.raises(InvalidRequest, match="at most 16"):
            decider.decide("x", {str(number): PLAIN["noul"] for number in range(17)})
        with pytest.raises(InvalidRequest, match="limit is 62"):
            decider.decide("x", {"q": QUESTIONS["many"]})
        with pytest.raises(TooManyTokens, match="8,192"):
            decider.decide(tiny.words(8200), PLAIN)


def test_a_threshold_holds_only_for_the_questions_that_it_was_fitted_among(intern, tmp_path):
    team, billing, rank = TICKET_QUESTIONS.values()
    # Only one question has labels. The others must be asked all the same, as they are in a live request.
    cases = [case.model_copy(update={"labels": {"team": case.labels["team"]}}) for case in make_cases(12)]
    calibrate(str(intern), cases, tmp_path / "fitted", 0.05, False, dtype="float32", device="cpu")
    with loaded(tmp_path / "fitted") as decider:

        def reason(questions):
            return decider.decide(cases[0].state, questions)["answers"]["team"]["x_reason"]

        assert reason(TICKET_QUESTIONS) == "too_few_labels"
        for other in (
            {"team": team},
            {"billing": billing, "team": team, "rank": rank},
            {"team": team, "renamed": billing, "rank": rank},
            TICKET_QUESTIONS | {"billing": billing | {"criteria": {"true": "about money"}}},
        ):
            assert reason(other) == "unknown_question_set"


def test_a_list_that_changed_among_the_cases_may_go_on_changing():
    def asked(tools, teams):
        questions = {
            name: {"type": "choice", "criteria": dict.fromkeys(each)}
            for name, each in (("tool", tools), ("team", teams))
        }
        return QuestionSet.of(parse(Request, {"state": "", "questions": questions}).questions)

    fitted = QuestionSet.common_to([asked("ab", "xy"), asked("bc", "xy")])
    assert fitted.covers(asked("ac", "yx"))
    assert not fitted.covers(asked("ab", "xz"))
