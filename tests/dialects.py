"""One request in every dialect, and a decider that accepts one of its questions."""

import httpx

from turnout.heads.calibration.calibrator import Calibration, QuestionFit, ThresholdFit
from turnout.heads.calibration.keys import question_key
from turnout.heads.calibration.scope import OptionList, Scope
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import Checkpoint, recognise
from turnout.heads.formats.wording import Wording
from turnout.heads.questions import Noul

QUESTIONS = {
    "team": {"type": "choice", "instructions": "which team", "criteria": {"shipping": "late", "billing": None}},
    "sure": {"type": "noul", "instructions": "refund"},
    "rush": {"type": "score", "instructions": "urgent", "criteria": ["no", "yes: please"]},
}
AS_OPENAI = {
    "team": {"type": "choice", "choices": [{"value": "shipping", "description": "late"}, {"value": "billing"}]},
    "sure": {"type": "predicate"},
    "rush": {"type": "score", "levels": [{"label": "no"}, {"label": "yes", "description": "please"}]},
}
GEMINI = "/v1beta/decisions"
PATHS = ["/v1/systemone", "/api/alpha/decisions", "/v1/decisions", "/v4/ai/decision-model", GEMINI]


def body(path, state="the order", names=QUESTIONS):
    questions = {name: QUESTIONS[name] for name in names}
    if path == "/v1/decisions":
        listed = [AS_OPENAI[name] | {"name": name, "instructions": q["instructions"]} for name, q in questions.items()]
        return {"model": "gpt-6-luna", "input": state, "questions": listed}
    if path == "/v4/ai/decision-model":
        renamed = {name: q | {"type": q["type"].replace("noul", "boolean")} for name, q in questions.items()}
        return {"stateParts": [{"type": "text", "text": state}], "questions": renamed}
    if path == GEMINI:
        described = {"team": QUESTIONS["team"] | {"criteria": {"shipping": "late", "billing": ""}}}
        asked = {name: described.get(name, question) for name, question in questions.items()}
        return {"model": "decisions-prerelease", "input": state, "questions": asked}
    return {"model": "jev-latest", "state": state, "questions": questions}


def post(url, path="/v1/systemone", key="unused", **options):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.post(url + path, json=body(path, **options), headers=headers, trust_env=False, timeout=60)


def answers(response):
    given = response.raise_for_status().json()["answers"]
    return given if isinstance(given, dict) else {answer["name"]: answer for answer in given}


def first_share(answer):
    """Of `true`, `shipping` or level 0, in any dialect."""
    shares = answer.get("probabilities", [{"probability": answer.get("noul", answer.get("probability"))}])
    return shares[0]["probability"] if isinstance(shares, list) else next(iter(shares.values()))


def with_threshold(base, path, temperature=1.0):
    found, sure = recognise(base), Noul(**QUESTIONS["sure"])
    manifest = folder.Manifest.on(found.base, head="labels", wording=Wording(), files=[])
    part = ThresholdFit(temperature=temperature, threshold=0.0, labels=100)
    listed = OptionList.of(sure)
    scope = Scope(lists=frozenset([listed.key]), options=listed.option_keys)
    fit = QuestionFit(name="sure", key=question_key(sure), scope=scope, ordinary=part, post_error=None)
    digest = Checkpoint(found.source, found.base, (), manifest).digest
    path.mkdir()
    folder.write_json(path / folder.MANIFEST, manifest)
    calibration = Calibration(weights=digest, max_error=0.05, temperatures={}, questions=[fit])
    folder.write_json(path / folder.CALIBRATION, calibration)
    return path
