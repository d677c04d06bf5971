"""What a calibration promises of one question, and how that held on some cases."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from turnout.heads.calibration.calibrator import Calibration, Calibrator, QuestionFit, ThresholdFit
from turnout.heads.calibration.keys import question_key
from turnout.training.judging.metrics import weighted_mean
from turnout.training.judging.predictions import Prediction, sample_of
from turnout.training.judging.thresholds import Labels, ThresholdSearch, contradicts

OTHER_MAX_ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2)


def promises_of(predictions: Sequence[Prediction], calibration: Calibration | None) -> dict[str, Any]:
    """`calibration` is None for a decider that has none, and for one behind a URL, which does not tell its promise."""
    promises = []
    joint_promise = _joint_promise(predictions[0], calibration) if calibration else None
    if calibration and not joint_promise:
        fits = _fits_for(predictions, calibration)
        for number, fit in enumerate(fits, 1):
            lists = f"for its lists of options, part {number} of {len(fits)}" if len(fits) > 1 else ""
            parts = {"not after an error": fit.ordinary, "after an error": fit.post_error}
            for moment, part in parts.items() if fit.post_error else [("", fit.ordinary)]:
                assert part is not None
                where = ", ".join(filter(None, [lists, moment]))
                promises.append(promise(part, calibration.limits.of(fit.name).max_error, where))
    accepted = [p for p in predictions if p.accept]
    errors = sample_of(accepted, (p.top != p.truth.label for p in accepted))
    limit = max((each["max_error"] for each in promises), default=None)
    # Opinions cannot break a promise about the truth, nor true outcomes one about agreeing with the upstream.
    judge = "opinions" if predictions[0].is_opinion else "outcomes"
    is_testable = all(each["judged_by"] == judge for each in promises)
    thresholds = sorted({each["threshold"] for each in promises} - {None})
    return {
        "name": predictions[0].name,
        "promises": promises,
        "joint_promise": joint_promise,
        "max_error": limit,
        "promise_broken": bool(limit and accepted and is_testable and contradicts(errors, limit)),
        # Each threshold, with the share of these answers that is certain enough for it.
        "thresholds": [(threshold, _share_above(predictions, threshold)) for threshold in thresholds],
        "coverage_by_max_error": _coverage_by_max_error(predictions),
    }


def promise(part: ThresholdFit, question_max_error: float, where: str) -> dict[str, Any]:
    return {
        "where": where,
        "threshold": part.threshold,
        "max_error": part.max_error or question_max_error,
        "judged_by": part.judged_by,
        "labels": part.labels,
        "max_miss": {miss.outcome: miss.max_miss for miss in part.misses},
    }


def _joint_promise(prediction: Prediction, calibration: Calibration) -> str | None:
    """In words, if the question's threshold was chosen together with others. Labelled answers cannot test it."""
    calibrator = Calibrator(calibration, calibration.weights, calibration.quantisation)
    if calibration.joint and calibrator.joint_threshold_of(prediction.name, prediction.question):
        return calibration.joint.promise.in_words()
    return None


def _fits_for(predictions: Sequence[Prediction], calibration: Calibration) -> list[QuestionFit]:
    examples = {id(p.question): p for p in predictions}.values()
    asked = {(question_key(p.question), p.listed.key): p.listed for p in examples}
    fits = [
        fit
        for fit in calibration.questions
        if any(
            key == fit.key and (listed.key in fit.scope.lists or fit.scope.covers(listed))
            for (key, _), listed in asked.items()
        )
    ]
    return [fit for fit in fits if fit.name == predictions[0].name] or fits


def _share_above(predictions: Sequence[Prediction], threshold: float | None) -> float | None:
    return 0.0 if threshold is None else weighted_mean(predictions, lambda p: p.outcome.certainty() >= threshold)


def _coverage_by_max_error(predictions: Sequence[Prediction]) -> list[tuple[float, float | None]]:
    """For a threshold that was fitted to these very answers, with no guard against unfamiliar states."""
    certainty = np.array([p.outcome.certainty() for p in predictions])
    search = ThresholdSearch(Labels(certainty, sample_of(predictions, (p.top != p.truth.label for p in predictions))))
    return [(rate, _share_above(predictions, search.threshold_for(rate))) for rate in OTHER_MAX_ERRORS]
