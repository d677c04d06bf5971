"""How soon a broken promise is caught, and how often a kept one is taken for broken.

By default it simulates audits. With --data, it also serves a trained decider in fallback mode and sends it banking77
messages, among which two new intents appear mid-stream. The upstream answers with the data set's own labels.
"""

import argparse
import json
import random
import statistics
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
from labelled import label_of, sample
from processes import server, turnout

from turnout.server.profiles import Promise
from turnout.server.verdicts import ACCEPTED, Verdict
from turnout.server.watching.question import QuestionWatch

LIMIT = 0.05
BASE = "sentence-transformers/all-MiniLM-L6-v2"
TEAMS = {
    "cards": "card_arrival card_linking card_not_working activate_my_card order_physical_card".split(),
    "transfers": "cancel_transfer failed_transfer pending_transfer transfer_timing declined_transfer".split(),
    "security": "passcode_forgotten verify_my_identity lost_or_stolen_phone pin_blocked change_pin".split(),
}
NEW_INTENTS = ["compromised_card", "lost_or_stolen_card"]  # They are for security, and sound as if for cards.
PROBLEMS = ["card_not_working", "failed_transfer", "declined_transfer", "pin_blocked"]
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team should take this?", "criteria": dict.fromkeys(TEAMS)},
    "failure": {"type": "noul", "instructions": "Has something failed or been refused?"},
}
TRAINING_CASES, REQUESTS_BEFORE, MOST_REQUESTS_AFTER, NEW_SHARE, AUDIT = 700, 1200, 2000, 0.25, 0.1


def audits_until_alarm(watch: QuestionWatch, rate: float, most: int, rng: random.Random) -> int | None:
    promise = Promise(after_error=False, threshold=0.5, labels=0, max_error=LIMIT, judged_by="opinions", misses=[])
    agreed, disagreed = Verdict(ACCEPTED, "a", "a"), Verdict(ACCEPTED, "a", "b")
    for number in range(1, most + 1):
        watch.test(disagreed if rng.random() < rate else agreed, promise, is_in_fair_sample=True)
        if watch.is_suspended:
            return number
    return None


def simulate() -> None:
    rng = random.Random(0)
    for rate in (LIMIT / 2, LIMIT):
        alarms = sum(audits_until_alarm(QuestionWatch(), rate, 10_000, rng) is not None for _ in range(100))
        print(f"Disagreement of {rate:.1%}: a false alarm in {alarms} of 100 runs of 10,000 audits.")
    for rate in (0.075, 0.1, 0.2, 0.5):
        delays = []
        for _ in range(200):
            watch = QuestionWatch()
            audits_until_alarm(watch, LIMIT / 2, 200, rng)
            delays.append(audits_until_alarm(watch, rate, 100_000, rng) or 100_000)
        median, worst_tenth = statistics.median(delays), statistics.quantiles(delays, n=10)[-1]
        print(f"A rise to {rate:.1%}: caught after {median:.0f} audits in half of runs, {worst_tenth:.0f} in 9 of 10.")


def labels_of(intent: str) -> dict[str, Any]:
    team = next((team for team, intents in TEAMS.items() if intent in intents), "security")
    return {"team": team, "failure": intent in PROBLEMS}


@contextmanager
def upstream(intent_of: dict[str, str]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            asked = json.loads(body)
            labels = labels_of(intent_of[asked["state"]])
            answers = {
                "team": {"type": "choice", "choice": labels["team"]},
                "failure": {"type": "noul", "noul": float(labels["failure"])},
            }
            reply = {"model": "labels", "answers": answers, "usage": {"input_tokens": len(body) // 4}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}"
        listening.shutdown()


def run_live(data: Path, output: Path) -> None:
    intent_of = {str(case.state): str(label_of(case)) for case in sample(data, "banking77", "train", 20_000)}
    known = [text for text, intent in intent_of.items() if any(intent in intents for intents in TEAMS.values())]
    new = [text for text, intent in intent_of.items() if intent in NEW_INTENTS]
    cases = [
        {"id": text, "state": text, "questions": QUESTIONS, "labels": labels_of(intent_of[text]), "tags": ["opinion"]}
        for text in known[:TRAINING_CASES]
    ]
    output.mkdir()
    (output / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    turnout("train", output / "cases.jsonl", "--base", BASE, "-o", output / "router")

    rng, usual = random.Random(0), known[TRAINING_CASES:]
    options = ["--upstream-mode", "fallback", "--audit", str(AUDIT), "--record", str(output / "traffic.db")]
    with (
        upstream(intent_of) as hosted,
        server(output / "router", "--upstream", hosted, *options) as (url, _),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):

        def send(texts: list[str], stage: str) -> None:
            """Until the team goes back upstream."""
            wrong = []
            for number, text in enumerate(texts, 1):
                reply = client.post("/v1/systemone", json={"model": "jev", "state": text, "questions": QUESTIONS})
                answer = reply.raise_for_status().json()["answers"]["team"]
                if answer["x_source"] == "local":
                    wrong.append(answer["choice"] != labels_of(intent_of[text])["team"])
                if answer.get("x_reason") == "promise_broken":
                    print(f"The team went back upstream at request {number:,}.")
                    break
            print(f"{stage}: {len(wrong):,} teams were answered here, and {sum(wrong):,} of those wrongly.")
            gauges = client.get("/metrics").text.splitlines()
            print(*(line for line in gauges if line.startswith(("turnout_recent", "turnout_drift"))), sep="\n")

        send(usual[:REQUESTS_BEFORE], "Before the new intents")
        send([rng.choice(new if rng.random() < NEW_SHARE else usual) for _ in range(MOST_REQUESTS_AFTER)], "With them")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("drift"), help="a new folder")
    args = parser.parse_args()
    simulate()
    if args.data:
        run_live(args.data, args.output)


if __name__ == "__main__":
    main()
