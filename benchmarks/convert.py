"""Rewrites the tau-bench, tau2-bench and InterCode results as OpenAI chat logs, which `turnout import` reads."""

import gzip
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from turnout.heads.cases import Case
from turnout.training.cases.truth import read_labelled
from turnout.training.importing.job import Import

Log = dict[str, Any]


def load(path: Path) -> Any:
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def tau(data: Path) -> Iterator[Log]:
    """A task keeps its number between the two benchmarks, so they share groups."""
    first, second = data / "trajectories/tau-bench", data / "trajectories/tau2-bench"
    tools = load(first / "tools-airline.json")
    for run in load(first / "gpt-4o-airline.json.gz"):
        yield {"task_id": f"airline/{run['task_id']}", "reward": run["reward"], "tools": tools, "messages": run["traj"]}
    for path in sorted(second.glob("*.json.gz")):
        domain, solo = next(name for name in ("airline", "retail", "telecom") if name in path.name), "solo" in path.name
        tools = load(second / f"tools-{domain}.json") + (load(second / "tools-telecom-user.json") if solo else [])
        results = load(path)
        tickets = {task["id"]: task.get("ticket") for task in results["tasks"]}
        for run in results["simulations"]:
            # The simulated customer calls tools too, which the agent does not see.
            messages = [
                message
                for message in run["messages"]
                if message.get("requestor", "assistant") == "assistant"
                and not (message["role"] == "user" and message.get("tool_calls"))
            ]
            # A run opens with a fixed greeting, which is no decision, or in solo mode with the ticket in the prompt.
            messages = [{"role": "user", "content": tickets[run["task_id"]]}, *messages] if solo else messages[1:]
            task = f"{domain}/{run['task_id']}"
            yield {"task_id": task, "reward": run["reward_info"]["reward"], "tools": tools, "messages": messages}


def intercode(data: Path) -> Iterator[Log]:
    for path in sorted((data / "trajectories/intercode").glob("*.json.gz")):
        for run in load(path).values():
            tool, turns = run["environment"].removeprefix("ic_"), run["turn_history"]
            messages: list[Log] = [{"role": "user", "content": run["query"]}]
            for action, seen, valid in zip(turns["actions"], turns["observations"], turns["valid_action"], strict=True):
                messages.append({"role": "assistant", "tool_calls": [{"name": tool, "arguments": str(action)}]})
                messages.append({"role": "tool", "content": str(seen), "is_error": not valid})
            # No task id: files number their tasks differently, so runs are grouped by the request itself.
            yield {"tools": [{"name": tool}], "messages": messages}


def cases(logs: Iterable[Log], question: str, work: Path) -> list[Case]:
    """Imported with default options, keeping one question."""
    (work / "logs.jsonl").write_text("".join(json.dumps(log) + "\n" for log in logs))
    print(*Import(paths=[work / "logs.jsonl"]).write(work / "cases.jsonl", overwrite=True), sep="\n")
    return [
        case.model_copy(
            update={
                field: {name: value for name, value in getattr(case, field).items() if name == question}
                for field in ("questions", "labels", "soft_labels")
            }
        )
        for case in read_labelled([work / "cases.jsonl"])
        if question in case.labels
    ]
