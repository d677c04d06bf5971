"""`turnout import` of JSON Lines: megabytes for each second of CPU time, and peak memory, at several sizes."""

import argparse
import gzip
import json
import os
import random
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import processes
from workloads import text

Json = dict[str, Any]
Messages = list[Json]


def made_runs() -> list[Messages]:
    """With about the lengths of tau-bench's: a long policy, 12 steps, and results that are JSON."""
    rng, runs = random.Random(0), []
    policy = {"role": "system", "content": text(rng, 1000)}
    for _ in range(200):
        messages: Messages = [policy, {"role": "user", "content": text(rng, 20)}]
        for step in range(6):
            function = {"name": f"tool_{rng.randrange(14)}", "arguments": json.dumps({"id": rng.getrandbits(40)})}
            rows = [{"id": rng.getrandbits(40), "note": text(rng, 12)} for _ in range(rng.randrange(1, 12))]
            messages += [
                {"role": "assistant", "tool_calls": [{"id": f"call_{step}", "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": f"call_{step}", "content": json.dumps(rows)},
                {"role": "assistant", "content": text(rng, 50)},
                {"role": "user", "content": text(rng, 20)},
            ]
        runs.append(messages)
    return runs


def tau_bench_runs(path: Path) -> list[Messages]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [run["traj"] for run in json.loads(data)]


def conversations(messages: Messages, number: int) -> Iterator[Json]:
    yield {"task_id": number, "messages": messages}


def model_calls(messages: Messages, number: int) -> Iterator[Json]:
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            response = {"id": f"{number}-{index}", "choices": [{"message": message}]}
            yield {"request": {"messages": messages[:index]}, "response": response}


def spans(messages: Messages, number: int) -> Iterator[Json]:
    """OTLP, one span a line."""
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            attributes = {"gen_ai.input.messages": messages[:index], "gen_ai.output.messages": [message]}
        elif message["role"] == "tool":
            attributes = {"gen_ai.tool.name": messages[index - 1]["tool_calls"][0]["function"]["name"]}
        else:
            continue
        pairs = [
            {"key": key, "value": {"stringValue": value if isinstance(value, str) else json.dumps(value)}}
            for key, value in attributes.items()
        ]
        span = {"traceId": f"{number:032}", "spanId": f"{index:016}", "startTimeUnixNano": index, "attributes": pairs}
        yield {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


LAYOUTS = {layout.__name__: layout for layout in (conversations, model_calls, spans)}


def write_traces(
    path: Path, runs: list[Messages], layout: Callable[[Messages, int], Iterator[Json]], size: float
) -> None:
    """Each copy of a run gets a task of its own, so that none is dropped as a repeat."""
    with path.open("w") as stream:
        for number in count():
            system, task, *rest = runs[number % len(runs)]
            messages = [system, task | {"content": f"{task['content']} (ticket {number})"}, *rest]
            stream.writelines(json.dumps(record) + "\n" for record in layout(messages, number))
            if stream.tell() >= size:
                return


def measure(traces: Path, tools: Path) -> tuple[float, float, str]:
    """CPU seconds with start-up, peak gigabytes, and the summary's line on what was made."""
    output = traces.with_name("cases.jsonl")
    command = [*processes.COMMAND, "import", str(traces), "--tools", str(tools), "-o", str(output), "--overwrite"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        summary = process.stdout.read().splitlines() if process.stdout else []
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The import failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, summary[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 1000])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--runs", type=Path, help="One of tau-bench's result files, to copy in place of made runs.")
    args = parser.parse_args()
    runs = tau_bench_runs(args.runs) if args.runs else made_runs()
    messages = (message for run in runs for message in run)
    called = {call["function"]["name"] for message in messages for call in message.get("tool_calls") or ()}
    with tempfile.TemporaryDirectory() as folder:
        traces, tools = Path(folder, "traces.jsonl"), Path(folder, "tools.json")
        tools.write_text(json.dumps([{"name": name, "description": f"Runs {name}."} for name in sorted(called)]))
        for layout in args.layouts:
            for megabytes in args.megabytes:
                write_traces(traces, runs, LAYOUTS[layout], megabytes * 1e6)
                seconds, gigabytes, made = measure(traces, tools)
                speed = traces.stat().st_size / 1e6 / seconds
                print(f"{layout}, {megabytes:g} MB: {speed:.1f} MB/s in {gigabytes:.3f} GB. {made}", flush=True)


if __name__ == "__main__":
    main()
