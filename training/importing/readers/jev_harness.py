"""Cases from the logs of JevAgentHarness, a proxy that asks a decider about each step of an agent.

`decisions.jsonl` has each question's options and what the agent's own model then did. `states.jsonl` has the state that
the proxy wrote, which is kept as it is, since the proxy will send the same to the new decider.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from turnout.heads.errors import TurnoutError
from turnout.training.cases.truth import OPINION
from turnout.training.episodes.values import Json
from turnout.training.importing.groups import digest, group_name, task_group
from turnout.training.importing.readers.json_records import read_records, skip_if_malformed
from turnout.training.importing.summary import Skips, Summary

NAME = "JevAgentHarness log"
LOG_NAMES = ("decisions.jsonl", "states.jsonl")

# The logs leave out the wording. A threshold holds only for the words that it was fitted on, so these are the proxy's.
_OPENING = "You are watching an AI agent work on the task below, one tool call at a time. "
INSTRUCTIONS = {
    "next_tool": _OPENING + "Which tool should the agent call next?",
    "task_done": _OPENING + "The agent now wants to end its turn with the reply shown at the end as PROPOSED FINAL "
    "REPLY, with no further tool calls. Is ending here right: is the task actually complete and the reply correct (or "
    "does the agent rightly need input from the user)?",
}
OWN_DESCRIPTIONS = {
    ("next_tool", "reply_without_tool"): "Call no tool: reply in text (the final answer, a report, or a question to "
    "the user)",
    ("task_done", "done"): "Ending the turn here is right: the task is complete and the reply is correct, or the agent "
    "rightly asks the user for input",
    ("task_done", "not_done"): "Work remains, a result was not checked, or the reply is wrong or incomplete",
}
MAX_DESCRIPTION_CHARS = 160  # The proxy sends this much of the first line of a tool's description.

Key = tuple[str, ...]  # It is the same for a decision and for its state.


class Decision(NamedTuple):
    place: str
    options: tuple[str, ...]
    label: str | None  # None if it must not be learned.


def is_log(path: Path) -> bool:
    """Any of its three logs. The third, of costs, gives no cases."""
    if ".jsonl" not in map(str.lower, path.suffixes):
        return False
    _, row = next(read_records(path, Skips()), ("", None))
    if not isinstance(row, dict) or not {"ts", "session"} <= row.keys():
        return False
    is_about_a_step = {"model_name", "step"} <= row.keys() and bool({"question", "tier"} & row.keys())
    return is_about_a_step or row.get("kind") == "cache"


@dataclass(kw_only=True)
class HarnessLogReader:
    """It adds to `summary` as it goes."""

    paths: Sequence[Path]
    tools: Mapping[str, str | None]  # Descriptions by name, from --tools.
    group_by: str | None
    keep_opinions: bool
    summary: Summary

    def cases(self) -> Iterator[Json]:
        skips = self.summary.skips
        waiting = self._decisions()
        count, has_states = 0, False
        for place, row in self._rows(Skips()):  # Bad lines were counted as the decisions were read.
            with skip_if_malformed(place, skips):
                has_states |= "state" in row
                if "state" in row and (decisions := waiting.get(_key(row))):
                    decision = decisions.popleft()
                    if decision.label is not None:
                        count += 1
                        yield {"id": f"decision{count}"} | self._case(row, decision)
        if waiting and not has_states:
            raise TurnoutError(
                f"{self.paths[0]} has no states.jsonl beside it, and a case needs its state. "
                "Run JevAgentHarness with `log_states: true`."
            )
        for decision in (decision for decisions in waiting.values() for decision in decisions if decision.label):
            skips.add("decisions whose state was not logged", decision.place)

    def _rows(self, skips: Skips) -> Iterator[tuple[str, Json]]:
        """Of the files that were given, and of the logs beside them, since neither log is of use alone."""
        beside = (path.with_name(name) for path in self.paths for name in LOG_NAMES if path.name in LOG_NAMES)
        for path in {path.resolve(): path for path in [*beside, *self.paths] if path.is_file()}.values():
            yield from read_records(path, skips)

    def _decisions(self) -> dict[Key, deque[Decision]]:
        decisions: dict[Key, deque[Decision]] = defaultdict(deque)
        distinct_options: dict[tuple[str, ...], tuple[str, ...]] = {}  # So that each list is in memory once.
        for place, row in self._rows(self.summary.skips):
            if not isinstance(row, dict) or "options" not in row:
                continue
            with skip_if_malformed(place, self.summary.skips):
                if reason := self._reason_to_skip(row):
                    self.summary.skips.add(reason, place)
                if row["question"] in INSTRUCTIONS:
                    options = tuple(map(str, row["options"]))
                    options = distinct_options.setdefault(options, options)
                    decisions[_key(row)].append(Decision(place, options, None if reason else str(row["label"])))
        return decisions

    def _reason_to_skip(self, row: Json) -> str | None:
        if row["question"] not in INSTRUCTIONS or row.get("label") is None:
            return "decisions for which the log cannot show what the agent's own model would have done"
        if not row.get("fit_ok"):
            self.summary.note(
                "JevAgentHarness's decider acted on some steps, so the cases lack those that it found easy. "
                "For a threshold that holds, log with `jah serve --preset shadow`."
            )
            return "decisions in which the decider swayed the agent's own model"
        if row["label"] not in row["options"] or row.get("n_options", 0) > len(row["options"]):
            return "decisions whose options are cut short, or lack what the agent chose"
        return None if self.keep_opinions else "decisions labelled by the agent's own model (--no-opinions)"

    def _case(self, row: Json, decision: Decision) -> Json:
        name, state = row["question"], row["state"]
        criteria = {option: self._description(name, option) for option in decision.options}
        task = state.partition("\n")[0]
        return {
            "state": state,
            "questions": {name: {"type": "choice", "instructions": INSTRUCTIONS[name], "criteria": criteria}},
            "labels": {name: decision.label},
            "group": task_group(row, self.group_by, decision.place) or digest(task),
            "tags": [OPINION],
            "imported_from": {
                "place": decision.place,
                "run": group_name("run", str(row["session"])),
                "step": int(row["step"]),
            },
        }

    def _description(self, question: str, option: str) -> str | None:
        if own := OWN_DESCRIPTIONS.get((question, option)):
            return own
        if option not in self.tools:
            self.summary.note(
                "JevAgentHarness does not log its tools' descriptions, but it sends them to a decider, which accepts "
                "only options as it was calibrated on them. Give the agent's tools with --tools FILE."
            )
        lines = (self.tools.get(option) or "").strip().splitlines()
        return lines[0].strip()[:MAX_DESCRIPTION_CHARS] if lines else None


def _key(row: Json) -> Key:
    """With the time, since a task that is run again can have the same session."""
    return tuple(str(row.get(field)) for field in ("ts", "session", "step", "question"))
