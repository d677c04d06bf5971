"""A state unlike the calibration traffic is not accepted, however sure the model is."""

import base64
import json
import math
import random
import string
from collections import Counter

import numpy as np
import pytest
from simulated import CHOICE, NOUL, calibrator, predicted, reason, served

from turnout.heads.calibration.guard import Guard, WordFeatures, split_words, words_by_field
from turnout.heads.cases import Case
from turnout.heads.questions import parse
from turnout.training.calibrating.guards import Guards
from turnout.training.cases.titles import Titles

OPENINGS = [
    "",
    "Hi,",
    "Hello there.",
    "Can you tell me why",
    "What do I do if",
    "I think",
    "Please help:",
    "Why is it that",
]
THINGS = "card transfer refund payment deposit withdrawal statement loan overdraft cheque fee balance".split()
FATES = ["was declined", "has not arrived", "is still pending", "went through twice", "shows the wrong amount"]
ENDINGS = ["", "today", "at the branch", "in the app", "since Monday", "and I need it for the rent", "while abroad"]
UNRELATED = [
    "What is the tallest mountain?",
    "Can you tell me a joke about cats?",
    "Why is it that the sky looks blue?",
    "Please help: my sourdough will not rise",
    "I think the second act drags a little.",
    "Wann fährt der nächste Zug nach Basel?",
    "明日の天気はどうですか",
    "SELECT name FROM planets ORDER BY mass;",
    "Lorem ipsum dolor sit amet",
]
EMPTY = ["", " \n", "???", {}, [], {"text": ""}, [None]]


def letters(rng):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(rng.randint(1, 8)))


def messages(count, seed):
    """Some have a word that comes only once, as a name or a slip of the finger does."""
    rng = random.Random(seed)
    return [
        f"{rng.choice(OPENINGS)} my {rng.choice(THINGS)} {rng.choice(FATES)} {rng.choice(ENDINGS)} "
        + letters(rng).split()[0] * (rng.random() < 0.5)
        for _ in range(count)
    ]


def step(task, number=0):
    steps = [{"call": "find_account", "arguments": f'{{"id": {number}}}'}, {"result": f"balance {number * 7}"}]
    return {"task": task, "steps": steps * (number % 3), "after_error": False}


def guard_of(states):
    cases = [parse(Case, {"id": 0, "state": state, "questions": {"q": NOUL}}) for state in states]
    return Guard.model_validate_json(Guards(cases, Titles(cases)).of("q").guard.model_dump_json())


def share_familiar(guard, states):
    return np.mean([guard.is_familiar(words_by_field(state)) for state in states])


@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize("wrap", [lambda text, _: text, step, lambda text, n: json.dumps(step(text, n))])
def test_foreign_states_are_refused_and_real_ones_pass(count, wrap):
    def states(texts):
        return [wrap(text, n) for n, text in enumerate(texts)]

    guard, rng = guard_of(states(messages(count, 0))), random.Random(0)
    assert share_familiar(guard, states(messages(500, 1))) > 0.88
    assert share_familiar(guard, states(letters(rng) for _ in range(200))) == 0
    assert share_familiar(guard, states([*UNRELATED, ""])) == 0
    assert share_familiar(guard, EMPTY + UNRELATED + [{"note": text} for text in UNRELATED]) == 0


def test_one_more_field_and_another_spelling_are_still_familiar():
    guard = guard_of([step(text, n) for n, text in enumerate(messages(300, 0))])
    assert share_familiar(guard, [step("MY CARD WAS DECLINED…") | {"sent": "2031-05-06"}]) == 1


def test_a_few_real_texts_with_no_known_word_do_not_let_nonsense_in():
    rng = random.Random(99)
    guard = guard_of(messages(90, 0) + [letters(rng) for _ in range(10)])
    assert share_familiar(guard, [letters(rng) for _ in range(100)]) == 0


def test_scripts_without_spaces():
    rng = random.Random(0)
    things, fates = (
        ["银行卡", "转账", "退款", "账单", "贷款", "存款"],
        ["被拒绝了", "还没有到账", "金额不对", "扣了两次"],
    )
    texts = [f"我的{rng.choice(things)}{rng.choice(fates)}。{n}" for n in range(300)]
    guard = guard_of(texts[:200])
    assert share_familiar(guard, texts[200:]) > 0.88
    assert share_familiar(guard, ["世界上最高的山是哪一座", "给我讲一个关于猫的笑话"]) == 0


def test_traffic_whose_states_are_all_empty_may_go_on_so():
    guard = guard_of([{"n": " " * n} | {str(n): None} for n in range(50)])
    assert share_familiar(guard, [""]) == 1 and share_familiar(guard, UNRELATED) == 0


def sure_answers(texts, right=True):
    return [predicted(text, CHOICE, "a" if right else "b", [9, 0, 0]) for text in texts]


def test_the_threshold_is_fitted_on_what_the_guard_lets_through():
    rng = random.Random(0)
    junk = sure_answers([letters(rng) for _ in range(20)], right=False)
    fitted = calibrator(sure_answers(messages(400, 0)) + junk)
    accepted, error = served(fitted, sure_answers(messages(400, 1)) + sure_answers(UNRELATED, right=False))
    assert accepted > 0.85 and error == 0
    assert reason(fitted, state=UNRELATED[0]) == "unfamiliar_state"


def test_a_wrong_answer_to_a_state_that_recurs_is_not_hidden_by_the_guard():
    recurring = sure_answers(["unsubscribe"] * 100, right=False)
    assert served(calibrator(sure_answers(messages(400, 0)) + recurring), recurring)[0] == 0


def test_it_stores_no_text():
    guard = guard_of([*messages(100, 0), "my card was declined for Zanzibar Quokka"])
    stored = guard.model_dump_json().encode() + guard.keys + guard.weights
    assert not any(word in stored.lower() for word in (b"declined", b"zanzibar", base64.b64encode(b"declined")))
    # A pair of words that came only once is not there even as a hash, so no text can be pieced together.
    pair = WordFeatures.of(words_by_field("zanzibar quokka"), guard.floors).keys[1, 1]
    assert pair not in np.frombuffer(guard.keys, "<u4")


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_are_those_of_counting_by_hand(seed):
    """Made-up words have no everyday rate, so each weight follows from its count alone."""
    rng = random.Random(seed)
    vocabulary = ["qx" + "".join(rng.choices("zvkjq", k=6)) for _ in range(30)]
    texts = [" ".join(rng.choices(vocabulary[:25], k=rng.randint(2, 9))) for _ in range(80)]
    guard = guard_of(texts)

    def pairs(text):
        return list(zip([None, *text.split()], text.split(), strict=False))

    seen = {word for text in texts for word in text.split()}
    pair_counts = Counter(pair for text in texts for pair in set(pairs(text)))
    for text in (" ".join(rng.choices(vocabulary, k=rng.randint(1, 9))) for _ in range(100)):
        weights = [
            math.log1p(1500) * (pair[1] in seen) + (count := pair_counts[pair]) / (count + 1) * (count > 1)
            for pair in pairs(text)
        ]
        if abs(np.mean(weights) - guard.floors[0]) > 0.01:
            assert guard.is_familiar(words_by_field(text)) == (np.mean(weights) > guard.floors[0])


def test_the_hashing_that_stored_guards_depend_on():
    assert split_words("Don\u2019t pay £12, 好吗?") == [b"don", b"t", b"pay", b"0", "好".encode(), "吗".encode()]
    words = words_by_field({"a": [{"b": "Card"}, {"b": True}]})
    assert words == {564197754: [370448595, 4261170317]}
    assert WordFeatures.of(words, words).keys.tolist() == [[829382237, 1972079607], [2106929998, 3569950106]]
