"""Files of cases whose lines share long questions."""

import json
import random
from pathlib import Path

import pytest

from turnout.heads.case_files import REMEMBERED_QUESTIONS, CaseEncoder, read_cases
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import parse

SHORT = {"type": "noul", "instructions": "Urgent?"}


def long_question(stem, options=100):
    return {"type": "choice", "instructions": "Which?", "criteria": {f"{stem} {n}": None for n in range(options)}}


def cases_of(stem, count, options=100):
    questions = {"topic": long_question(stem, options), "urgent": SHORT}
    return [{"id": f"{stem}{n}", "state": f"text {n}", "questions": questions} for n in range(count)]


def lines_of(cases, **options):
    return list(map(CaseEncoder(**options).line, cases))


@pytest.fixture
def read(tmp_path):
    def read_lines(lines):
        (tmp_path / "cases.jsonl").write_bytes(b"".join(lines))
        return list(read_cases(tmp_path / "cases.jsonl"))

    return read_lines


def test_a_long_list_adds_little_to_the_file_and_is_held_once(read):
    lines = lines_of(cases_of("a", 3000, options=1000))
    assert sum(map(len, lines)) < 200 * 3000
    cases = read(lines)
    assert len(cases) == 3000 and len({id(case.questions["topic"]) for case in cases}) == 1
    assert list(cases[-1].questions) == ["topic", "urgent"] and cases[-1].questions["topic"].outcome_count == 1000


def test_lines_stand_alone_if_their_questions_are_short_or_sharing_is_off():
    short = cases_of("a", 3, options=5)
    assert list(map(json.loads, lines_of(short))) == short
    assert list(map(json.loads, lines_of(cases_of("a", 3), share_questions=False))) == cases_of("a", 3)


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_the_lines_of_two_files_is_read_rightly_or_refused(read, seed):
    rng, first, second = random.Random(seed), cases_of("a", 200), cases_of("b", 200)
    pairs = list(zip(first + second, lines_of(first) + lines_of(second), strict=True))
    start = rng.randrange(400)
    chosen = rng.sample(pairs, rng.choice([3, 200, 400])) if seed % 2 else pairs[start : start + rng.choice([3, 200])]
    stems = {case["id"][0] for case, _ in chosen}
    if stems == {case["id"][0] for case, line in chosen if b"question_keys" in line}:
        assert read(line for _, line in chosen) == [parse(Case, case) for case, _ in chosen]
    else:
        with pytest.raises(TurnoutError, match=r"cases\.jsonl:\d+: .*not in this file.*--repeat-questions"):
            read(line for _, line in chosen)


def test_more_questions_than_are_remembered(read):
    cases = [case for n in range(REMEMBERED_QUESTIONS + 9) for case in cases_of(f"q{n}", 2, options=80)]
    pairs = list(zip(cases, lines_of(cases), strict=True))
    for order in (pairs, pairs[::2] + pairs[1::2], pairs[::-1]):
        assert read(line for _, line in order) == [parse(Case, case) for case, _ in order]


def test_an_edit_must_reach_every_copy(read):
    lines = lines_of(cases_of("a", 300))
    edited = [line.replace(b"Which?", b"What topic?") for line in lines]
    assert {case.questions["topic"].instructions for case in read(edited)} == {"What topic?"}
    for mixed in (edited[:1] + lines[1:], edited + lines):
        with pytest.raises(TurnoutError, match=r"same key as a different one at .*cases\.jsonl:1\b"):
            read(mixed)


def test_a_later_format_and_a_changed_reference_are_refused(read):
    first, second = lines_of(cases_of("a", 2))
    with pytest.raises(TurnoutError, match=r":2 has case format 4.*Upgrade"):
        read([first, second.replace(b'"case_format":2', b'"case_format":4')])
    with pytest.raises(TurnoutError, match="no other field"):
        read([first, second.replace(b'{"same_as"', b'{"instructions":"Other?","same_as"')])


def test_a_file_of_format_2_still_opens():
    cases = list(read_cases(Path(__file__).parents[1] / "stored" / "cases-v2" / "cases.jsonl"))
    assert [(case.labels["label"], case.questions["label"].outcome_count) for case in cases] == [
        (f"option {number}", 30) for number in range(3)
    ]
