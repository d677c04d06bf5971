"""Secrets go, by key and by shape. Prose stays."""

import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.heads.masking.requests import find_masked_name, mask_names, mask_request, mask_value
from turnout.heads.masking.text import MASK, mask_text, may_hold_secret
from turnout.heads.questions import Request, parse

SECRET, OTHER = "Zq8xT3vLw9Rk2mPd7HcY5nB4", "Hh7uW2sKd4Fg9jLp3QaX6zC1"


@pytest.mark.parametrize(
    "key",
    "Authorization Proxy-Authorization password newPassword password_confirmation DB_PASS api_key apiKeys X-Api-Key "
    "client_secret SECRET_KEY_BASE STRIPE_KEY access_token credentials Cookie Set-Cookie private_key auth pwd "
    "userPwd dbPass basicAuth authHeader session_key".split(),
)
@pytest.mark.parametrize(
    "value", ["Basic dXNlcjpwdw==", "tulip", 'a"b\\', 12345678, {"value": "tu}lip", "more": [1]}, ["one", "two"]]
)
def test_any_value_under_a_secrets_key_is_masked_in_json_and_in_json_as_text(key, value):
    given, wanted = ({"a": [{key: inner, "after": "kept"}]} for inner in (value, MASK))
    assert mask_value(given) == wanted
    assert mask_text(repr(given)) == repr(wanted)
    assert mask_text(json.dumps(given, indent=2)) == json.dumps(wanted, indent=2)
    for _ in range(3):  # As a call's arguments, in a logged request, in a log.
        given, wanted = json.dumps(given), json.dumps(wanted)
        assert mask_text(given) == wanted


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        *((template, SECRET) for template in ["Invalid token: § is expired", "my API key is §", "Bearer §"]),
        *((template, SECRET) for template in ["Authorization: Token §", "Authorization: §", "clé, token: §"]),
        *((template, "tulip") for template in ["password: §", "user: bob password: §\nrole: x", "token=§&page=2"]),
        *((template, "tulip") for template in ["<password>§</password>", "x --db-password § y", "mysql -u a -p§ db"]),
        *((template, "tulip") for template in ["curl -u me:§ x", "redis://:§@host", "env['API_KEY'] = '§'"]),
        ('[{"name": "Authorization", "value": "§"}]', "tulip"),
        ("- name: DB_PASSWORD\n  value: §\n- name: x", "tulip"),
        ("db:\n  api_key:\n    §\n  host: here", "value: tulip\n    id: 7"),
        ("Authorization: Bearer §", "tulip"),
        ("send Bearer § along", "my-own-token"),
        ('"password":\n  "§"', "tulip"),
        ("password: §", "true-love99"),
        ("user: bob, pass: §", "hunter22"),
        ("Wrong password: § for bob", "hunter22"),
        ("DB_PASSWORD=§ run", "a&b,c;d"),
        ("Cookie: §\nHost: here", "a=1; session=tulip"),
        ("sent Basic § twice", "dXNlcjpwdw=="),
        ('{"text": "keys:\\n§"}', f"sk-{SECRET}"),
        ("key: § done", f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----"),
    ],
)
def test_a_secret_in_text_goes_and_the_rest_stays(template, secret):
    assert mask_text(template.replace("§", secret)) == template.replace("§", MASK)


@pytest.mark.parametrize(
    "text",
    [
        "Invalid token: expired",
        "Token: expired",
        "Error: invalid access_token: signature mismatch",
        "Invalid API key: not found.",
        "Invalid token: ExpiredSignatureError",
        "Invalid token: 401 Unauthorized",
        "SyntaxError: Unexpected token: '}'",
        "Missing field 'password': required",
        "Wrong password: 3 attempts left",
        "Forgot password: help",
        "Password: must be at least 8 characters",
        "Reset password: https://example.com/reset",
        "I forgot my password. My password is wrong!",
        "The secret: always rest the dough.",
        "PWD=/srv/app",
        "password: doesn't match",
        "pass: 12, fail: 0",
        "Price per token: 0.002",
        "Authorization: pending approval",
        "Jeton invalide, token: expiré depuis hier",
        "We sell bearer instruments. The Basic plan costs less.",
        "def login(password: str, token: str | None):\n    if not token:\n        return",
        '{"max_tokens": 50, "token": null, "has_password": true, "password": ""}',
        "task-0123456789abcdef0 pk_customer_addresses http://a:80/b mkdir -p a; docker run -u 1000:1000",
    ],
)
def test_prose_stays(text):
    assert mask_text(text) == text


def test_fields_that_hold_no_secret_stay():
    state = {"max_tokens": 5, "token": None, "has_password": True, "password": "", "key": "a", "tags": ["token", "x"]}
    state |= {"prior_authorization": "denied", "Dual authorization": 2}
    state |= {"How do I change my password": "In the settings.", 7: "seven"}
    assert mask_value(state) == state


def test_secrets_in_lists_and_in_keys():
    assert mask_value([{"name": "X-Api-Key", "value": 7}, "--token", "tulip", "x"]) == [
        {"name": "X-Api-Key", "value": MASK},
        *("--token", MASK, "x"),
    ]
    assert mask_value([["Host", "here"], ["X-Api-Key", "tulip"]]) == [["Host", "here"], ["X-Api-Key", MASK]]
    assert mask_value([{"user": "bob", "pass": "tulip"}, {"pass": 3}]) == [{"user": "bob", "pass": MASK}, {"pass": 3}]
    by_key = mask_value({f"sk-{SECRET}": 1, f"sk-{OTHER}": 2})
    assert list(by_key.values()) == [1, 2] and all(key.startswith(MASK) for key in by_key)


def test_questions_are_masked_and_answers_come_back_in_the_callers_words():
    options = {f"sk-{SECRET}": None, f"sk-{OTHER}": f"token={SECRET}", MASK: None, "password": "Cannot log in"}
    questions = {
        f"is sk-{SECRET} it": {"type": "choice", "instructions": {"api_key": 12345678}, "criteria": options},
        "token": {"type": "score", "criteria": ["low", f"password={SECRET}"]},
        "works": {"type": "noul", "criteria": {"true": f"curl -u me:{SECRET}"}},
    }
    request = parse(Request, {"state": {"password": 12345678}, "questions": questions})
    masked = mask_request(request)
    assert not any(secret in masked.request.model_dump_json() for secret in (SECRET, OTHER, "12345678"))
    assert masked.request.questions[f"is {MASK} it"].criteria["password"] == "Cannot log in"
    assert mask_request(masked.request).request is masked.request

    def answered(asked):
        """The second outcome, in the caller's order, is the likeliest."""
        answers = {}
        for name, question in asked.questions.items():
            order = list(question.criteria) if question.type == "choice" else question.outcomes
            shares = np.array([5.0 if order.index(outcome) == 1 else 1.0 for outcome in question.outcomes])
            answers[name] = question.answer(shares / shares.sum())
        return answers

    assert masked.restore_answers(answered(masked.request)) == answered(request)
    assert masked.mask_answers(answered(request)) == answered(masked.request)


def test_names_stay_distinct_whatever_their_order_and_can_be_found_again():
    names = [MASK, "other", f"use sk-{SECRET}", *(f"sk-{SECRET}{n}" for n in range(300))]
    masked = mask_names(names)
    assert len(set(masked)) == len(names) and masked[:3] == [MASK, "other", f"use {MASK}"]
    assert mask_names(names[::-1]) == masked[::-1]
    assert mask_names(masked) == masked
    assert [find_masked_name(name, masked) for name in names] == masked
    assert find_masked_name("another", masked) is None


PIECES = r"""
    password PassPhrase pwd _pass secret token credentials api_key Cookie --token is Bearer basic Authorization curl -u
    mysql -p :// a:b@ sk- ghp_ xoxb- AKIA AIza ya29. eyJ hooks.slack.com/services/ ABCDEFGH12345678 tulip expired value
    abcdefgh12345678abcdefgh dXNlcjpwdw== . : : : = = => " " ' \ \n é { } [ ] , & <token> </ [secret]
""".split()
PIECES += ["\n", "\n  ", "-----BEGIN PRIVATE KEY-----", "-----END PRIVATE KEY-----"]


def test_masking_twice_is_masking_once_and_the_quick_test_hides_nothing():
    rng, changed = random.Random(0), 0
    for _ in range(20_000):
        text = "".join(piece + rng.choice(["", "", " "]) for piece in rng.choices(PIECES, k=rng.randint(2, 12)))
        masked = mask_text(text)
        assert mask_text(masked) == masked
        if masked != text:
            changed += 1
            assert may_hold_secret(f"before\n{text}\nafter")
    assert changed > 1000


texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
values = st.recursive(
    texts | st.integers() | st.none(), lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=8
)


@given(values)
@settings(derandomize=True, max_examples=150, deadline=None)
def test_masking_any_json_twice_is_masking_it_once(value):
    assert mask_value(mask_value(value)) == mask_value(value)
