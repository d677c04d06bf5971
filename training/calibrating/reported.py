"""What a calibration found, put into the report of the decider that was just trained."""

from collections.abc import Mapping, Sequence
from typing import Any

from turnout.training.calibrating.findings import Finding, Outlook, ThresholdFacts
from turnout.training.judging.promised import promise


def with_findings(result: Mapping[str, Any], findings: Sequence[Finding]) -> dict[str, Any]:
    """The stored calibration has the thresholds, but not what other limits or more labels would have given."""
    questions = {}
    for title, question in result["questions"].items():
        own = [finding for finding in findings if finding.title == title]
        promises = [_promise(finding, finding.facts) for finding in own if finding.facts]
        remarks = [f"{finding.text} {finding.advice}".strip() for finding in own if not finding.facts]
        questions[title] = question | {"promises": promises or question["promises"], "remarks": remarks}
    return {**result, "questions": questions}


def _promise(finding: Finding, facts: ThresholdFacts) -> dict[str, Any]:
    assert facts.fit.max_error is not None
    return promise(facts.fit, facts.fit.max_error, finding.where) | {
        "coverage_by_max_error": list(facts.coverage_by_max_error.items()),
        "advice": [_outlook(facts.outlook), *([finding.advice] if facts.fit.threshold is not None else [])],
    }


def _outlook(outlook: Outlook | None) -> str:
    if outlook is None:
        return "More labels to calibrate on are not expected to raise the share that it accepts."
    gain = "get a threshold" if outlook.coverage is None else f"accept {outlook.coverage:.0%}"
    return f"With about {outlook.more_labels:,} more labels to calibrate on, it might {gain}."
