"""The steps of docs/upstream.md on banking77: shadow, record, train, calibrate, fall back.

A decider trained on half of the training split stands in for the hosted API. The other half is the
traffic that is recorded, and the test split is the traffic after the switch.
"""

import argparse
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from labelled import label_of, sample
from processes import server, turnout
from workloads import SMALL_MODEL

from turnout.heads.cases import Case

FEEDBACK_SHARE = 0.5


def send(url: str, cases: Sequence[Case], feedback_share: float = 0) -> list[dict[str, Any]]:
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client, ThreadPoolExecutor(8) as pool:

        def ask(case: Case) -> dict[str, Any]:
            body = {"model": "jev-latest"} | case.model_dump(include={"state", "questions"})
            response = client.post("/v1/systemone", json=body).raise_for_status()
            if random.Random(str(case.id)).random() < feedback_share:
                outcome = {"request_id": response.headers["x-request-id"], "labels": case.labels}
                client.post("/v1/feedback", json=outcome).raise_for_status()
            return response.json()["answers"]["intent"]

        answers = list(pool.map(ask, cases))
        print(client.get("/v1/stats").json())
        return answers


def error_rate(pairs: Sequence[tuple[Case, dict[str, Any]]]) -> str:
    return f"{sum(answer['choice'] != label_of(case) for case, answer in pairs) / len(pairs):.1%} of {len(pairs):,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    out, training, test = args.output, *(sample(args.data, "banking77", split, 20_000) for split in ("train", "test"))
    out.mkdir()
    (out / "hosted.jsonl").write_text("".join(case.model_dump_json() + "\n" for case in training[:5000]))
    turnout("train", out / "hosted.jsonl", "--frozen", "--base", SMALL_MODEL, "-o", out / "hosted")

    with server(out / "hosted") as (hosted, _):
        with server(SMALL_MODEL, "--upstream", hosted, "--record", out / "first.db") as (url, _):
            send(url, training[5000:8500], FEEDBACK_SHARE)
        print(turnout("import", out / "first.db", "-o", out / "first.jsonl"))
        print(turnout("train", out / "first.jsonl", "--frozen", "--base", SMALL_MODEL, "-o", out / "trained"))

        with server(out / "trained", "--upstream", hosted, "--record", out / "second.db") as (url, _):
            send(url, training[8500:], FEEDBACK_SHARE)
        turnout("import", out / "second.db", "-o", out / "second.jsonl")
        print(turnout("calibrate", out / "trained", out / "second.jsonl", "-o", out / "calibrated"))

        with server(out / "calibrated", "--upstream", hosted, "--upstream-mode", "fallback") as (url, _):
            pairs = list(zip(test, send(url, test), strict=True))
        alone = list(zip(test, send(hosted, test), strict=True))
    local = [pair for pair in pairs if pair[1]["x_source"] == "local"]
    print(f"Kept local: {len(local) / len(test):.1%}. Their errors: {error_rate(local)}.")
    print(f"All errors: {error_rate(pairs)}. With the upstream alone: {error_rate(alone)}.")


if __name__ == "__main__":
    main()
