"""Measuring a decider on labelled cases, overall and by slice."""

import gc
import random
import time
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from turnout.engine import Decider
from turnout.heads.calibration.calibrator import Calibration
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import as_text
from turnout.training.cases.corrections import was_corrected
from turnout.training.cases.seen import read_seen, unseen
from turnout.training.cases.truth import PICKED, is_post_error, labelled_part
from turnout.training.judging.breakdown import breakdown
from turnout.training.judging.flips import flip_rate
from turnout.training.judging.metrics import Baseline, measure
from turnout.training.judging.policy import Policy
from turnout.training.judging.policy_figures import judge_policy
from turnout.training.judging.predictions import Answerer, Local, Prediction, grouped, predict
from turnout.training.judging.promised import promises_of
from turnout.training.judging.remote import Remote

TIMED_CASES, REORDERED_CASES = 20, 200
MAX_QUESTION_SLICES = 30
# These see no order among options, and to reverse them would be to give them names that they never learned.
ORDERLESS_HEADS = ("match", "patches")
LENGTH_EDGES = (1_000, 4_000, 16_000, 64_000)  # Characters, since each model counts tokens its own way.


@dataclass(frozen=True)
class Evaluation:
    result: dict[str, Any]  # The figures, as JSON values. They hold no text of any case.
    predictions: list[Prediction]  # Those that the figures are about.
    seen: set[str]  # The keys of what the decider was trained on, as far as that is known.

    def with_quotes(self) -> dict[str, Any]:
        """The result, with the states of its example mistakes."""
        by_title = grouped(self.predictions, lambda p: p.title)
        questions = {
            title: figures | breakdown(by_title[title], quoting=True)
            for title, figures in self.result["questions"].items()
        }
        return self.result | {"questions": questions}


def evaluate_each(
    models: Sequence[str],
    cases: Sequence[Case],
    keys: Mapping[str, str | None],
    ngrams: Baseline | None = None,
    policy: Policy | None = None,
    **settings: Any,
) -> list[Evaluation]:
    """Local models are loaded one at a time."""
    evaluations = []
    for model in models:
        if model.lower().startswith(("http://", "https://")):
            evaluations.append(_evaluation(Remote(model, keys.get(model)), cases, ngrams=ngrams, policy=policy))
        else:
            with Decider(model, **settings) as decider:
                found = _evaluation(Local(decider), cases, read_seen(decider.default.checkpoint), ngrams, policy=policy)
            evaluations.append(replace(found, result=found.result | {"model": model}))
            del decider
            gc.collect()  # Its weights must be gone before the next one's arrive.
    return evaluations


def evaluate(
    answerer: Answerer,
    cases: Sequence[Case],
    seen: set[str] | None = None,
    ngrams: Baseline | None = None,
    cross_fitted: list[Prediction] | None = None,
) -> dict[str, Any]:
    """`seen` is what the decider was trained on, if that is known.

    `cross_fitted` has the answers to cases that it was trained on. It is then asked only to time it.
    """
    return _evaluation(answerer, cases, seen, ngrams, cross_fitted).result


def _evaluation(
    answerer: Answerer,
    all_cases: Sequence[Case],
    seen: set[str] | None = None,
    ngrams: Baseline | None = None,
    cross_fitted: list[Prediction] | None = None,
    policy: Policy | None = None,
) -> Evaluation:
    cases = [case for case in all_cases if PICKED not in case.tags]
    if not cases:
        raise TurnoutError("All of these cases were picked for being hard, so they can measure nothing.")
    sample = random.Random(0).sample(cases, min(len(cases), REORDERED_CASES))
    latency_ms = _latency_ms(answerer, sample[: TIMED_CASES + 1])  # First, while no cache holds these cases.
    calibration = _calibration_of(answerer)
    joint = calibration.joint if calibration else None
    held_together = {each.name for each in joint.questions} if joint else set()
    if cross_fitted is None:
        predictions, refusals = predict(answerer, cases, also_ask=held_together)
    else:
        predictions, refusals = cross_fitted, []
    sample_ids = set(map(id, sample))
    has_order = not (isinstance(answerer, Local) and answerer.decider.default.checkpoint.head in ORDERLESS_HEADS)
    sampled = [p for p in predictions if id(p.case) in sample_ids and has_order]
    kinds = grouped(predictions, lambda p: p.is_opinion)
    judged = kinds.get(False, predictions)  # Opinions stand in only where there is no true outcome at all.
    slices = _slices(judged)
    if len(kinds) > 1:
        slices["agreement with the upstream"] = kinds[True]
    question_slices, by_title = _question_slices(judged, slices), grouped(judged, lambda p: p.title)
    result = {
        "model": answerer.name,
        "cases": len(cases),
        "refused": len(refusals),
        "first_refusal": next(iter(refusals), None),
        "trained_on": len(cases) - len(unseen(cases, seen)) if seen and cross_fitted is None else 0,
        "cross_fitted": cross_fitted is not None,
        "latency_ms": latency_ms,
        "flips": flip_rate(answerer, [p for p in sampled if p.question.type == "choice"]),
        "score_flips": flip_rate(answerer, [p for p in sampled if p.question.type == "score"]),
        "slices": {title: measure(some, ngrams) for title, some in slices.items()},
        "question_slices": question_slices,
        "questions": {
            title: promises_of(by_title[title], calibration) | breakdown(by_title[title]) for title in question_slices
        },
        "opinions_only": False not in kinds,
        "picked": len(all_cases) - len(cases),
        "corrected": sum(map(was_corrected, cases)),
    }
    if policy:
        result["policy"] = judge_policy(policy, judged, joint.promise if joint else None)
    return Evaluation(result, judged, seen or set())


def _calibration_of(answerer: Answerer) -> Calibration | None:
    calibrator = answerer.decider.default.calibrator if isinstance(answerer, Local) else None
    return calibrator.calibration if calibrator and calibrator.applies else None


def _slices(predictions: list[Prediction]) -> dict[str, list[Prediction]]:
    slices = {"all": predictions}
    by_name = sorted(grouped(predictions, lambda p: p.title).items(), key=lambda item: -len(item[1]))
    for name, named in by_name[:MAX_QUESTION_SLICES]:
        if len(by_name) > 1:
            slices[f"question {name}"] = named
        if True in (kinds := grouped(named, lambda p: is_post_error(p.case))):
            for post_error, some in sorted(kinds.items()):
                slices[f"question {name}, {'after an error' if post_error else 'not after an error'}"] = some
    if rest := [p for _, named in by_name[MAX_QUESTION_SLICES:] for p in named]:
        slices["other questions"] = rest
    lengths = grouped(predictions, lambda p: bisect(LENGTH_EDGES, len(as_text(p.case.state))))
    for band, some in sorted(lengths.items()) if len(lengths) > 1 else ():
        lower = (0, *LENGTH_EDGES)[band]
        upper = f"to {LENGTH_EDGES[band]:,}" if band < len(LENGTH_EDGES) else "or more"
        slices[f"states of {lower:,} {upper} characters"] = some
    return slices


def _question_slices(predictions: Sequence[Prediction], slices: Mapping[str, Any]) -> dict[str, str]:
    """For each question that has a slice to itself, that slice's title."""
    titles = list(dict.fromkeys(p.title for p in predictions))
    if len(titles) == 1:
        return {titles[0]: "all"}
    return {title: f"question {title}" for title in titles if f"question {title}" in slices}


def _latency_ms(answerer: Answerer, cases: Sequence[Case]) -> dict[str, float]:
    times = []
    for case in cases:
        started = time.perf_counter()
        list(answerer.answer([labelled_part(case)]))
        times.append(1000 * (time.perf_counter() - started))
    times = times[1:] or times  # The first also connects, or encodes the options.
    return {"median": float(np.median(times)), "p95": float(np.percentile(times, 95))}
