"""Other makers' deciders, one module each. docs/models.md says how each was checked."""

from turnout.heads.base import Base
from turnout.heads.errors import LoadError
from turnout.heads.files import HEAD_FILES, Source
from turnout.heads.published import agent_decision, decider, decision_json, jev, jeva, readout, strands

# decision.json is last: a repository may add one for transformers beside its makers' own files.
READERS = (jev, jeva, agent_decision, decider, strands, readout, decision_json)


def recognise_published(source: Source) -> Base | None:
    for reader in READERS:
        if found := reader.recognise(source):
            return found
    # Read as a chat model or a plain adapter, a decider with its own head would give plausible wrong answers.
    for name in (*HEAD_FILES, "joint_config.json"):
        if (source.path / name).exists():
            raise LoadError(f"{source.name} has a {name}, but no turnout.json or other file that says how to use it.")
    return None
