"""Other makers' deciders, one module each. docs/models.md says how each was checked."""

from dataclasses import replace
from typing import Protocol

from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import HEAD_FILES, Source
from turnout.heads.bases.releases import SETTINGS_KNOWN
from turnout.heads.errors import LoadError
from turnout.heads.published import agent_decision, d3_pplx, decider, decision_json, jev, jeva, laya, strands


class FormatModule(Protocol):
    """What each format's module has."""

    def claim(self, source: Source) -> str | None:
        """The name of the file that marks `source` as being in this format, if it is."""

    def read(self, source: Source) -> BaseCheckpoint: ...


# Under the first base rules, a folder that several formats claim goes to the earliest, so the order must stay.
FORMAT_MODULES: tuple[FormatModule, ...] = (jev, jeva, agent_decision, decider, strands, d3_pplx, decision_json, laya)


def recognise_published(source: Source) -> BaseCheckpoint | None:
    claims = {marker: reader for reader in FORMAT_MODULES if (marker := reader.claim(source))}
    if not claims:
        _refuse_unknown_head(source)
        return None
    ambiguity = (
        f"{source.name} has the files of several formats: {' and '.join(claims)}. Each has its own prompt, "
        "so Turnout cannot tell how to ask this model. Serve a copy with only the right one."
    )
    first_reader = next(iter(claims.values()))
    try:
        base = first_reader.read(source)
    except LoadError as error:
        if len(claims) > 1:
            raise LoadError(ambiguity) from error
        raise
    objections = [ambiguity] if len(claims) > 1 else []
    if (source.path / "adapter_config.json").exists() and base.adapter != source.path:
        objections.append(
            f"{source.name} has both {next(iter(claims))} and adapter_config.json, and the {base.kind} format has no "
            "adapter in that place. Keep the adapter in a folder of its own."
        )
    if source.revision not in SETTINGS_KNOWN:
        objections += base.objections
    return replace(base, objections=tuple(objections))


def _refuse_unknown_head(source: Source) -> None:
    """Read as a chat model or a plain adapter, a decider with its own head would give plausible wrong answers."""
    for name in (*HEAD_FILES, "joint_config.json"):
        if (source.path / name).exists():
            raise LoadError(f"{source.name} has a {name}, but no turnout.json or other file that says how to use it.")
