"""What span-based traces have in common: model calls that repeat the history, and tool runs that carry the flag."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from turnout.training.episodes.episode import Episode, Message, check_text, whole_episodes


@dataclass(frozen=True)
class ToolRun:
    started: float
    call_id: str | None
    name: str
    output: str
    failed: bool | None

    def __post_init__(self) -> None:
        check_text(self.name, self.call_id)


def join(model_calls: Sequence[Episode], runs: Sequence[ToolRun]) -> Iterator[Episode]:
    """One trace's episodes. A run is matched to its call by id or, failing that, by name and order."""
    by_id = {run.call_id: run for run in runs if run.call_id}
    by_name = defaultdict(list)
    for run in sorted((run for run in runs if not run.call_id), key=lambda run: run.started):
        by_name[run.name].append(run)
    episodes = list(whole_episodes(model_calls))
    made = [call for episode in episodes for message in episode.messages for call in message.calls]
    for name, named in by_name.items():
        # A call may come from an earlier trace of the conversation, so the runs are the last ones.
        call_ids = [call.id for call in made if call.name == name and call.id]
        by_id.update(zip(reversed(call_ids), reversed(named), strict=False))
    flags: dict[str | None, bool] = {key: run.failed for key, run in by_id.items() if run.failed is not None}
    for episode in episodes:
        messages = [replace(message, failed=flags.get(message.call_id, message.failed)) for message in episode.messages]
        # The last step's results are in no model call.
        last_calls = messages[-1].calls if messages else ()
        for call in last_calls:
            if call.id in by_id:
                run = by_id[call.id]
                messages.append(Message("tool", run.output, call_id=call.id, failed=run.failed))
        yield replace(episode, messages=messages)
