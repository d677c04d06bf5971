"""The console's first view: what one decider saves, what holds it back, and each question's readiness."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from turnout.server.console import totals
from turnout.server.console.readiness import Readiness
from turnout.server.console.totals import QuestionTotals
from turnout.server.errors import NotFound
from turnout.server.profiles import Profile
from turnout.server.verdicts import ACCEPTED
from turnout.server.watching.watch import Watch

CHARACTERS_PER_TOKEN = 4  # Only until the upstream has said what a whole request costs.
MOST_UNASKED_QUESTIONS = 20
MIN_BLOCKED_SHARE = 0.05
WORST_FIRST = ("suspended", "drifting", "not_ready", "ready", "unknown")


def overview(
    database: sqlite3.Connection | None, watch: Watch, served: Sequence[Profile], key: str | None
) -> dict[str, Any]:
    """Of the decider with this key, or of the default one. With no recording, it has only what the watch knows."""
    recorded = {decider.profile.key: decider for decider in totals.recorded_deciders(database)} if database else {}
    profiles = {profile.key: profile for profile in served}
    served_keys = set(profiles)
    profiles |= {key: decider.profile for key, decider in recorded.items() if key not in served_keys}
    if key and key not in profiles:
        raise NotFound("That decider is neither served nor in the recording.")
    profile = profiles[key] if key else served[0]

    by_question = totals.question_totals(database, profile.key) if database else {}
    unasked = [name for name in profile.promises if name not in by_question]
    suspended = [name for name in unasked if watch.snapshot(profile.key, name).is_suspended]
    listed = {name: QuestionTotals() for name in [*suspended, *unasked[:MOST_UNASKED_QUESTIONS]]} | by_question
    questions = [
        Readiness(profile, name, counts, watch.snapshot(profile.key, name)).as_json() for name, counts in listed.items()
    ]
    questions.sort(key=lambda question: (WORST_FIRST.index(question["status"]), -question["accepted"].total))
    return {
        "deciders": [
            {
                "key": key,
                "name": each.name,
                "description": each.description,
                "is_served": key in served_keys,
                "first_time": recorded[key].first_time if key in recorded else None,
                "last_time": recorded[key].last_time if key in recorded else None,
            }
            for key, each in profiles.items()
        ],
        "decider": profile.key,
        "recording": totals.uncounted_and_lost(database) if database else None,
        "savings": _savings(totals.request_totals(database, profile.key)) if database else None,
        "blocker": _blocker(by_question),
        "questions": questions,
    }


def _savings(sums: dict[str, int]) -> dict[str, Any]:
    """A call that was never made has no bill, so its tokens are estimated from its length."""
    is_metered = sums["metered_characters"] > 0
    per_character = sums["metered_tokens"] / sums["metered_characters"] if is_metered else 1 / CHARACTERS_PER_TOKEN
    return {
        "requests": sums["requests"],
        "calls_saved": sums["saved"],
        "tokens_saved": round(per_character * sums["saved_characters"]),
        "calls_savable": sums["all_accepted"],
        "tokens_savable": round(per_character * sums["accepted_characters"]),
        "tokens_are_metered": is_metered,
    }


def _blocker(by_question: dict[str, QuestionTotals]) -> dict[str, Any] | None:
    """One question that is not accepted takes its whole request upstream. This one does so most often.

    None if no question stands out, as when the same unfamiliar states hold them all back.
    """
    deferred = {name: counts.every["asked"] - counts.asked_by_reason[ACCEPTED] for name, counts in by_question.items()}
    most_asked = max((counts.every["asked"] for counts in by_question.values()), default=0)
    if not deferred or max(deferred.values()) - min(deferred.values()) < MIN_BLOCKED_SHARE * most_asked:
        return None
    name = max(deferred, key=lambda name: (deferred[name], by_question[name].every["blocked_alone"]))
    return {"question": name, "requests": deferred[name], "alone": by_question[name].every["blocked_alone"]}
