"""Which settings for an agent's state a decider keeps, of those that its cases were imported with.

It keeps those of the most cases. Cases that record none, such as a table's or a recording's, have no say.
"""

from collections import Counter
from collections.abc import Iterable

from turnout.heads.cases import AgentStateSettings, Case


def commonest_settings(cases: Iterable[Case]) -> AgentStateSettings | None:
    """Of settings that are equally common, the first that occurs."""
    counts = _count_settings(cases)
    return max(counts, key=counts.__getitem__, default=None)


def describe_mixture(cases: Iterable[Case]) -> list[str]:
    """A line for the user if the cases' states were not all built alike."""
    counts = _count_settings(cases)
    if len(counts) < 2:
        return []
    kinds = "; ".join(f"{count:,} with {_in_words(settings)}" for settings, count in counts.most_common())
    return [
        f"These cases were imported with different settings: {kinds}. The decider keeps the first of these for live "
        "states. To make the cases alike, import their traces again with the same options."
    ]


def describe_change(earlier: AgentStateSettings | None, kept: AgentStateSettings | None) -> list[str]:
    """A line for the user if a decider's settings are replaced."""
    if earlier is None or kept is None or earlier == kept:
        return []
    return [
        f"The decider's earlier cases were imported with {_in_words(earlier)}, and these with {_in_words(kept)}. "
        "It now keeps the latter for live states, since its new thresholds hold only for such states."
    ]


def _count_settings(cases: Iterable[Case]) -> Counter[AgentStateSettings]:
    return Counter(
        case.imported_with.agent_state for case in cases if case.imported_with and case.imported_with.agent_state
    )


def _in_words(settings: AgentStateSettings) -> str:
    words = f"--state-version {settings.state_version} --state-tokens {settings.state_tokens}"
    return words if settings.error_pattern is None else f"{words} --error-pattern {settings.error_pattern!r}"
