"""What the recording and the console know of a decider: a key that tells it from others, and what it promises."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel

from turnout.heads.calibration.calibrator import Calibration, Calibrator, Judge, QuestionFit, ThresholdFit
from turnout.heads.calibration.joint import JointPromise, JointThreshold
from turnout.heads.calibration.keys import digest
from turnout.heads.questions import Question


class MissLimit(BaseModel):
    outcome: str
    max_miss: float
    judged_by: Judge


class Promise(BaseModel):
    """Of one threshold. A question has a second one for states after an error, and others for other option lists."""

    after_error: bool
    threshold: float | None  # None accepts nothing.
    labels: int
    max_error: float
    judged_by: Judge
    misses: list[MissLimit]
    # The promise in words, if the threshold was chosen together with others. Audits cannot test such a promise.
    joint: str | None = None

    @classmethod
    def of_joint(cls, promise: JointPromise, threshold: JointThreshold, after_error: bool = False) -> Self:
        return cls(
            after_error=after_error,
            threshold=threshold.threshold_for(after_error),
            labels=promise.samples,
            max_error=1.0,
            judged_by="opinions",
            misses=[],
            joint=promise.in_words(),
        )

    @classmethod
    def of(cls, calibration: Calibration, fit: QuestionFit, part: ThresholdFit) -> Self:
        return cls(
            after_error=part is fit.post_error,
            threshold=part.threshold,
            labels=part.labels,
            max_error=part.max_error or calibration.limits.of(fit.name).max_error,
            judged_by=part.judged_by,
            misses=[MissLimit.model_validate(miss, from_attributes=True) for miss in part.misses],
        )


class Profile(BaseModel):
    """A recording holds it, so that the console can describe a decider that is no longer served."""

    key: str  # It changes with the weights or the calibration, but not with the folder's name or Turnout's version.
    name: str
    description: str
    promises: dict[str, list[Promise]]  # By question. Empty unless it has a calibration that applies.


@dataclass(frozen=True)
class ProfiledDecider:
    profile: Profile
    calibrator: Calibrator

    @classmethod
    def of(cls, name: str, description: str, source: str, calibrator: Calibrator) -> Self:
        """`source` identifies a model that has no calibration. Hashing its weights could take minutes."""
        calibration = calibrator.calibration
        promises: dict[str, list[Promise]] = {}
        identity: list[object] = [source]
        if calibration and calibrator.applies:
            identity = [calibration.weights, calibration.quantisation]
            for fit, part in _parts(calibration):
                promise = Promise.of(calibration, fit, part)
                promises.setdefault(fit.name, []).append(promise)
                cutoffs = [(miss.outcome, miss.max_miss, miss.cutoff) for miss in part.misses]
                identity.append([fit.name, fit.key, part.temperature, part.threshold, promise.max_error, cutoffs])
            if joint := calibration.joint:
                identity.append(joint.model_dump(mode="json"))
                for each in joint.questions:
                    promises[each.name] = [Promise.of_joint(joint.promise, each, moment) for moment in (False, True)]
        profile = Profile(key=digest(json.dumps(identity))[:12], name=name, description=description, promises=promises)
        return cls(profile, calibrator)

    def promise_for(self, name: str, question: Question, after_error: bool | None) -> tuple[str, Promise] | None:
        """The name that the question was calibrated under, and the promise that covers it in such a state."""
        calibration, joint = self.calibrator.calibration, self.calibrator.joint
        if joint and (threshold := self.calibrator.joint_threshold_of(name, question)):
            return threshold.name, Promise.of_joint(joint.promise, threshold, bool(after_error))
        if not calibration or not (fit := self.calibrator.fit_of(name, question)):
            return None
        return fit.name, Promise.of(calibration, fit, fit.parts(after_error)[0])

    def calibrated_names(self, questions: Mapping[str, Question]) -> dict[str, str]:
        """For the questions that callers name otherwise than the cases did: the cases' name, by the caller's."""
        if not self.profile.promises:
            return {}
        others = {name: question for name, question in questions.items() if name not in self.profile.promises}
        covering = {name: self.promise_for(name, question, None) for name, question in others.items()}
        return {name: found[0] for name, found in covering.items() if found}


def _parts(calibration: Calibration) -> Iterator[tuple[QuestionFit, ThresholdFit]]:
    for fit in calibration.questions:
        yield fit, fit.ordinary
        if fit.post_error:
            yield fit, fit.post_error
