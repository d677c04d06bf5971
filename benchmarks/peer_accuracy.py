"""Servers on the same weights, on the same test cases: does a shorter prompt cost accuracy?"""

import argparse
import statistics
from pathlib import Path

import httpx
from labelled import accuracy, label_of, sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cases", type=int, default=150)
    args = parser.parse_args()
    for name in ("strategyqa", "shell-guard", "bfcl-tool-choice", "banking77"):
        cases = [case for case in sample(args.data, name, "test", 1000) if label_of(case) is not None][: args.cases]
        bodies = [
            {"model": "jev-latest"} | c.model_dump(include={"state", "questions"}, exclude_unset=True) for c in cases
        ]
        cells = []
        for url in args.urls:
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                replies = [client.post("/v1/systemone", json=body).raise_for_status().json() for body in bodies]
            right = accuracy(cases, [answer for reply in replies for answer in reply["answers"].values()])
            cells.append(f"{right:.2f}, {statistics.mean(r['usage']['input_tokens'] for r in replies):.0f} tokens")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
