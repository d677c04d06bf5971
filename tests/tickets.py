"""An easy task of made-up tickets, for training tiny models."""

import random

from turnout.heads.cases import Case
from turnout.heads.questions import parse
from turnout.training.fitting.recipe import Recipe

TEAMS = ["billing", "shipping", "sales"]
QUESTIONS = {
    "team": {"type": "choice", "instructions": "which team", "criteria": dict.fromkeys(TEAMS)},
    "billing": {"type": "noul", "instructions": "billing"},
    "rank": {"type": "score", "instructions": "rank", "criteria": ["late", "urgent", "broken"]},
}


def make_cases(count, seed=0, questions=QUESTIONS, noise=0.0):
    rng, cases = random.Random(seed), []
    for n in range(count):
        index = rng.randrange(3)
        state = f"{seed} {n} " + " ".join(rng.choices(["the", "order", "card", "please"], k=3) + [TEAMS[index]] * 4)
        index = rng.randrange(3) if rng.random() < noise else index
        labels = {"team": TEAMS[index], "billing": index == 0, "rank": index}
        data = {"id": n, "state": state, "questions": questions, "labels": {name: labels[name] for name in questions}}
        cases.append(parse(Case, data))
    return cases


def write(path, cases):
    path.write_text("".join(case.model_dump_json(exclude_unset=True) + "\n" for case in cases))
    return path


def recipe(base, **options):
    return Recipe(base=str(base), **{"dtype": "float32", "device": "cpu"} | options)


def ask(decider, case, model=None):
    return decider.decide(case.state, case.model_dump()["questions"], model)["answers"]
