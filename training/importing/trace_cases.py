"""The traces of one import, from files to cases."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

from turnout.heads.errors import TurnoutError
from turnout.training.episodes.definitions import Tools, tools
from turnout.training.episodes.episode import Episode
from turnout.training.episodes.values import Json
from turnout.training.importing.assembling.episodes import whole_episodes
from turnout.training.importing.masking import masked_steps
from turnout.training.importing.preview import episode_lines
from turnout.training.importing.readers import TraceReader
from turnout.training.importing.readers.json_records import read_records, skip_if_malformed
from turnout.training.importing.steps import Asking, step_cases
from turnout.training.importing.summary import Skips, Summary, counted
from turnout.training.state import StateOptions

NO_TOOLS = "runs in which no tool is listed or called, so that there is no choice to learn (--tools can list some)"
NO_STEPS = "runs in which the agent never acts"
NO_TASK = "runs in which no message of a user or system prompt was found, so that their states would lack the task"


@dataclass(kw_only=True)
class TraceImport:
    state: StateOptions
    asking: Asking
    tools_file: Path | None
    group_by: str | None
    episodes_to_show: int
    summary: Summary
    readers: dict[Path, TraceReader] = field(default_factory=dict)

    def cases(self) -> Iterator[Json]:
        summary = self.summary
        settings = {"imported_with": self.state.as_stored().model_dump(exclude_none=True)}
        some_call_a_tool = False
        for number, episode in enumerate(self.episodes(summary.skips), 1):
            episode.tools = self._tools_of(episode)
            if not episode.tools:
                summary.skips.add(NO_TOOLS, episode.place)
            elif not any(message.role == "assistant" for message in episode.messages):
                summary.skips.add(NO_STEPS, episode.place)
            elif not any(message.role in ("user", "system") for message in episode.messages):
                summary.skips.add(NO_TASK, episode.place)
            else:
                summary.episodes += 1
                some_call_a_tool = some_call_a_tool or any(message.calls for message in episode.messages)
                yield from (case | settings for case in self._cases_of(episode, number))
                continue
            self._show(episode, number, [])
        if summary.episodes and summary.cases and not some_call_a_tool:
            summary.note(
                "No tool call was found in these runs, so every next_tool label is reply_to_user. "
                "If the agent did call tools, --show 3 prints what was read."
            )

    def episodes(self, skips: Skips) -> Iterator[Episode]:
        files = (reader.read(read_records(path, skips), skips) for path, reader in self.readers.items())
        return whole_episodes(chain.from_iterable(files), skips)

    def _cases_of(self, episode: Episode, number: int) -> Iterator[Json]:
        cases = step_cases(episode, f"episode{number}", self.group_by, self.state, self.summary.skips, self.asking)
        if self.state.mask_secrets:
            cases = masked_steps(cases, episode)
        if number > self.episodes_to_show:
            return cases
        shown = list(cases)
        self._show(episode, number, shown)
        return iter(shown)

    def _show(self, episode: Episode, number: int, cases: list[Json]) -> None:
        if number <= self.episodes_to_show:
            self.summary.shown += episode_lines(episode, cases, self.state)

    def _tools_of(self, episode: Episode) -> Tools:
        """A request may name only the server of a tool that the model's provider runs."""
        offered = episode.tools or self._fallback_tools
        hosted = [call.name for message in episode.messages for call in message.calls if call.hosted]
        return offered | {name: None for name in hosted if name not in offered}

    @cached_property
    def _fallback_tools(self) -> Tools:
        """For traces that do not say which tools were on offer: those of --tools, or else all that were called."""
        if self.tools_file:
            return read_tools(self.tools_file)
        called: set[str] = set()
        for episode in self.episodes(Skips()):
            if not episode.tools:
                called.update(call.name for message in episode.messages for call in message.calls)
        if called:
            self.summary.note(
                f"Some runs do not list the agent's tools, so their options are the {counted(len(called), 'tool')} "
                "that those runs called. For the whole list, with descriptions, pass --tools FILE."
            )
        return dict.fromkeys(sorted(called))


def read_tools(path: Path) -> Tools:
    problems = Skips()
    listed: Tools = {}
    for place, record in read_records(path, problems):
        with skip_if_malformed(place, problems):
            listed |= tools(record["tools"] if "tools" in record and "type" not in record else [record])
    if problems.counts or not listed:
        advice = (
            f"--tools needs a JSON list of tool definitions, as in a request to OpenAI or Anthropic. {path} is not."
        )
        raise TurnoutError("\n".join([advice, *problems.describe()]))
    return listed
