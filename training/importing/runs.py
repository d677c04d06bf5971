"""What a trace says of a run as a whole: how it ended, and what it is called."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from turnout.heads.cases import RunOutcome
from turnout.heads.errors import TurnoutError
from turnout.heads.masking.text import mask_text
from turnout.heads.textfiles import open_text
from turnout.training.episodes.episode import Episode
from turnout.training.episodes.values import decoded
from turnout.training.importing.groups import TASK_FIELDS, find_field, group_name

# Each is looked for at the top, then in `metadata` and `extra`, and then in the same way under these.
OUTCOME_HOLDERS = ("info", "reward_info", "report", "verifier_result")
SUCCESS_FIELDS = ("success", "resolved", "is_success", "is_resolved")
REWARD_FIELDS = ("reward", "rewards.reward")
SCORES_FIELDS = ("scores", "feedback_stats")
RUN_ID_FIELDS = ("run_id", "trace_id", "traceId", "session_id", "sessionId", "id")
MAX_STATUS_CHARS = 100


def run_outcome(fields: dict[str, Any]) -> RunOutcome | None:
    """An exit status never settles success: an agent that submits its work may be wrong, and one cut off right."""
    holders = [fields, *filter(None, (find_field(fields, name) for name in OUTCOME_HOLDERS))]

    def values(names: tuple[str, ...]) -> list[Any]:
        found = (find_field(holder, name) for holder in holders for name in names)
        return [value for value in found if value is not None]

    scores = next(filter(None, map(_scores, values(SCORES_FIELDS))), {})
    verdict = _first_number([*values(SUCCESS_FIELDS), *map(scores.get, SUCCESS_FIELDS)])
    reward = _first_number([*values(REWARD_FIELDS), scores.get("reward")])
    status = next((str(value) for value in values(("exit_status", "termination_reason")) if value != ""), None)
    if verdict is None and reward is None and status is None and not scores:
        return None
    return RunOutcome(
        succeeded=_succeeded(reward if verdict is None else verdict),
        reward=reward,
        exit_status=status and mask_text(status)[:MAX_STATUS_CHARS],
        scores=scores,
    )


def run_id(fields: dict[str, Any]) -> str | None:
    found = (find_field(fields, name) for name in RUN_ID_FIELDS)
    return next((group_name("run", str(value)) for value in found if isinstance(value, str | int)), None)


class OutcomesFile:
    """Outcomes that were judged apart from the traces, as SWE-bench's are, by the id of a run or of its task."""

    def __init__(self, path: Path) -> None:
        with open_text(path) as stream:
            text = stream.read()
        try:
            listed = from_json(text)
        except ValueError as error:
            raise TurnoutError(f"{path} is not JSON: {error}.") from None
        if isinstance(listed, dict) and isinstance(listed.get("resolved_ids"), list):  # SWE-bench's report of a run.
            failed = [*(listed.get("unresolved_ids") or ()), *(listed.get("empty_patch_ids") or ())]
            listed = dict.fromkeys(map(str, failed), False) | dict.fromkeys(map(str, listed["resolved_ids"]), True)
        if not isinstance(listed, dict):
            raise TurnoutError(f"{path} must be a JSON object, with an outcome under each run's or task's id.")
        self._outcomes = {name: _listed_outcome(path, name, value) for name, value in listed.items()}

    def outcome_of(self, episode: Episode) -> RunOutcome | None:
        names = (find_field(episode.fields, field) for field in (*RUN_ID_FIELDS, *TASK_FIELDS))
        found = (self._outcomes.get(str(name)) for name in names if isinstance(name, str | int))
        return next(filter(None, found), None)


def _listed_outcome(path: Path, name: str, value: Any) -> RunOutcome:
    fields = value if isinstance(value, dict) else {"success" if isinstance(value, bool) else "reward": value}
    if (outcome := run_outcome(fields)) is None:
        raise TurnoutError(
            f"{path} has no outcome under {name!r}. "
            "Give true, false, a reward, or an object with `success`, `resolved` or `reward`."
        )
    return outcome


def _succeeded(value: float | None) -> bool | None:
    """Partial credit is neither a success nor a failure."""
    return None if value is None or 0 < value < 1 else value >= 1


def _first_number(values: list[Any]) -> float | None:
    """True counts as 1, and false as 0."""
    for value in values:
        if isinstance(value, str):  # Spans and tables hold numbers and booleans as text.
            with suppress(ValueError):
                value = from_json(value.lower())
        if isinstance(value, int | float) and abs(value) <= sys.float_info.max:  # Not infinite, and not NaN.
            return float(value)
    return None


def _scores(scores: Any) -> dict[str, float]:
    """From numbers by name, Langfuse's list of names and values, or LangSmith's averages by name."""
    scores = decoded(scores)
    if isinstance(scores, list):
        scores = {str(score["name"]): score for score in scores if isinstance(score, dict) and "name" in score}
    if not isinstance(scores, dict):
        return {}
    numbers = {
        name: _first_number([score.get("value"), score.get("avg")] if isinstance(score, dict) else [score])
        for name, score in scores.items()
    }
    return {name: number for name, number in numbers.items() if number is not None}
