"""Which cases a decider was trained on. Figures and thresholds from those would flatter it."""

import json
from collections.abc import Sequence

from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.training.cases.truth import seen_keys


def read_seen(found: Checkpoint) -> set[str]:
    path = found.source.path / folder.SEEN
    return set(json.loads(path.read_text())) if found.manifest and path.exists() else set()


def unseen(cases: Sequence[Case], seen: set[str]) -> list[Case]:
    """The cases that share neither a state nor a group with what a decider was trained on."""
    return [case for case in cases if seen.isdisjoint(seen_keys([case]))]
