"""The cases that an untrained model's temperatures and weights are fitted to. None is from a test split.

A temperature has to serve questions of any difficulty, so there are easier tasks and harder ones.
"""

import random
from pathlib import Path
from typing import Any

from labelled import label_of, sample

from turnout.heads.cases import Case, Label

CAPITALS = {
    "Australia": "Canberra", "Austria": "Vienna", "Canada": "Ottawa", "Chile": "Santiago", "China": "Beijing",
    "Cuba": "Havana", "Denmark": "Copenhagen", "Egypt": "Cairo", "Finland": "Helsinki", "France": "Paris",
    "Germany": "Berlin", "Ghana": "Accra", "Greece": "Athens", "Hungary": "Budapest", "Iran": "Tehran",
    "Iraq": "Baghdad", "Ireland": "Dublin", "Italy": "Rome", "Japan": "Tokyo", "Kenya": "Nairobi", "Norway": "Oslo",
    "Peru": "Lima", "Poland": "Warsaw", "Portugal": "Lisbon", "Russia": "Moscow", "Spain": "Madrid",
    "Sweden": "Stockholm", "Thailand": "Bangkok", "Turkey": "Ankara", "Vietnam": "Hanoi",
}  # fmt: skip


def fitting_tasks(data: Path) -> dict[str, list[Case]]:
    messages = sample(data, "banking77", "train", 200)
    sentences = sample(data, "emobank", "train", 10_000)
    return {
        "strategyqa": sample(data, "strategyqa", "train", 60),
        "banking77, is it this intent or a like one": [_is_it_this_intent(case) for case in messages[100:150]],
        "emobank, is it pleasant or unpleasant": _is_it_pleasant(sentences[:1000], 40),
        "banking77, 2 to 6 random options": [_few_options(case, alike=False) for case in messages[150:175]],
        "banking77, 2 to 6 like options": [_few_options(case, alike=True) for case in messages[175:200]],
        "emobank": _evenly_by_level(sentences, 8),
        "banking77": messages[:100],
        "long lists that take reasoning": _reasoning_cases(),
    }


def _case(state: Any, question: dict[str, Any], label: Label) -> Case:
    return Case.model_validate({"id": "", "state": state, "questions": {"q": question}, "labels": {"q": label}})


def _wrong_intents(case: Case, rng: random.Random, alike: bool) -> list[str]:
    """Shuffled. If `alike`, those that share the most words with the right one come first."""
    (question,) = case.questions.values()
    right_words = set(str(label_of(case)).split("_"))
    wrong = [intent for intent in question.outcomes if intent != label_of(case)]
    rng.shuffle(wrong)
    return sorted(wrong, key=lambda intent: -len(right_words & set(intent.split("_")))) if alike else wrong


def _is_it_this_intent(case: Case) -> Case:
    rng = random.Random(case.id)
    is_right = rng.random() < 0.5
    intent = str(label_of(case)) if is_right else _wrong_intents(case, rng, alike=True)[0]
    instructions = f"Is this message about {intent.replace('_', ' ')}?"
    return _case(case.state, {"type": "noul", "instructions": instructions}, is_right)


def _is_it_pleasant(sentences: list[Case], count: int) -> list[Case]:
    """Half of the answers are yes. Of the others, about half are about a neutral sentence."""
    neutral, rng = 2, random.Random(0)
    levels = {case.id: int(str(label_of(case))) for case in sentences}
    cases = []
    for number in range(count):
        is_true, asks_if_pleasant = number % 2 == 0, rng.random() < 0.5
        agreeing, opposed = ({3, 4}, {0, 1}) if asks_if_pleasant else ({0, 1}, {3, 4})
        wanted = agreeing if is_true else rng.choice([opposed, {neutral}])
        sentence = next(case for case in sentences if levels.get(case.id) in wanted)
        del levels[sentence.id]
        instructions = f"Would a reader find this sentence {'pleasant' if asks_if_pleasant else 'unpleasant'}?"
        cases.append(_case(sentence.state, {"type": "noul", "instructions": instructions}, is_true))
    return cases


def _evenly_by_level(sentences: list[Case], count_each: int) -> list[Case]:
    """Most of emobank is neutral. A temperature must not make up for one set's skew."""
    by_level = [[case for case in sentences if label_of(case) == level] for level in range(5)]
    return [case for cases in by_level for case in cases[:count_each]]


def _few_options(case: Case, alike: bool) -> Case:
    rng, (question,) = random.Random(case.id), case.questions.values()
    options = [label_of(case), *_wrong_intents(case, rng, alike)[: rng.randint(1, 5)]]
    return _case(case.state, question.model_dump() | {"criteria": dict.fromkeys(options)}, label_of(case))


def _reasoning_cases() -> list[Case]:
    """Made from templates. The option that is most like the state is seldom the right one, so similarity misleads."""
    rng, countries, cases = random.Random(0), list(CAPITALS), []

    def add(state: str, instructions: str, options: list[str], label: str) -> None:
        question = {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}
        cases.append(_case(state, question, label))

    for country in rng.sample(countries, 10):
        asked = f"What is the capital of {country}?"
        add("A quiz for the geography class.", asked, list(CAPITALS.values()), CAPITALS[country])
    for _ in range(10):
        first, second = rng.randint(2, 15), rng.randint(2, 15)
        state = f"I ordered {first} mugs on Monday and {second} more on Friday."
        add(state, "How many mugs were ordered in all?", [str(total) for total in range(1, 32)], str(first + second))
    for _ in range(10):
        home, away = rng.sample(countries, 2)
        state = f"I live in {home}, but please send it to my sister in {CAPITALS[away]}."
        add(state, "To which country should the parcel go?", countries, away)
    return cases
