"""Other makers' deciders, one module each. docs/models.md says how each was checked."""

from dataclasses import replace
from typing import Protocol

from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import Source
from turnout.heads.bases.releases import SETTINGS_KNOWN
from turnout.heads.errors import LoadError
from turnout.heads.published import (
    agent_decision,
    d3_pplx,
    decider,
    decision_json,
    intern_decision,
    jev,
    jeva,
    jevk5,
    kev,
    knowline,
    laya,
    strands,
)
from turnout.heads.published.unsupported import refuse_unsupported, why_unsupported


class FormatModule(Protocol):
    """What each format's module has."""

    def claim(self, source: Source) -> str | None:
        """The name of the file that marks `source` as being in this format, if it is."""

    def read(self, source: Source) -> BaseCheckpoint: ...


# Under the first base rules, a folder that several formats claim goes to the earliest, so the order must stay.
FORMAT_MODULES: tuple[FormatModule, ...] = (
    jev,
    jeva,
    agent_decision,
    decider,
    strands,
    d3_pplx,
    decision_json,
    intern_decision,
    jevk5,
    kev,
    knowline,
    laya,
)


def recognise_published(source: Source) -> BaseCheckpoint | None:
    claims = {marker: reader for reader in FORMAT_MODULES if (marker := reader.claim(source))}
    if not claims:
        refuse_unsupported(source)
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


def was_read_as_stock(source: Source) -> bool:
    """Whether this is one of the deciders that Turnout 0.4 and earlier took for a chat model."""
    return any(module.claim(source) for module in (intern_decision, jevk5, knowline)) or bool(why_unsupported(source))
