"""An imaginary shop's help desk, for docs/ticket-router.md. A model wrote its phrases, which decide the labels.

It plays each part that is not Turnout: the spreadsheets, whoever fills in a review, the hosted API and the application.
"""

import argparse
import csv
import json
import random
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

FOLDER = Path(__file__).parent
QUESTIONS = json.loads((FOLDER / "ticket_questions.json").read_text())
WRONG_LABELS = 0.03  # The share of the spreadsheet's rows that get another team's name on purpose.
HOSTED_ERRORS = 0.01

# The first phrases of each team are common and the last are rare, so that a few hundred tickets miss some.
PHRASES = {
    "account": [
        "I cannot sign in any more",
        "the link to reset my password never comes",
        "please change the email address on my profile",
        "I want my account and my data deleted",
        "the code you text me is always rejected",
        "someone else seems to have logged in as me",
        "I have two profiles and would like them merged",
        "stop sending me your newsletter",
        "my order history is empty since yesterday",
        "the site throws me out whenever I open the basket",
        "which details about me do you keep",
        "my surname is misspelt everywhere",
    ],
    "billing": [
        "I was charged twice",
        "I need an invoice with our tax number on it",
        "my card is declined at the checkout",
        "the discount code was not taken off the total",
        "there is a charge on my statement that I do not recognise",
        "can I pay in instalments",
        "the price went up between the basket and the receipt",
        "my gift voucher shows a balance of zero",
        "I paid for express delivery on an order that should ship free",
        "you took the money in the wrong currency",
        "a reminder came although I paid by transfer",
        "why is there a fee on top",
    ],
    "product": [
        "it does not switch on",
        "the manual does not explain how to set it up",
        "it makes a rattling noise",
        "is it safe to use outdoors",
        "the battery is flat after an hour",
        "do you sell spare parts for it",
        "how should I clean it",
        "it will not pair with my phone",
        "a red light keeps blinking",
        "will it work abroad",
        "one screw is left over after I put it together",
        "it smells of hot plastic",
    ],
    "returns": [
        "I would like to send it back",
        "can I swap it for another size",
        "I need a new return label",
        "I changed my mind and do not want to keep it",
        "you have had my return for two weeks and I have heard nothing",
        "it was a present, and I already own one",
        "I threw the box away, so can it still go back",
        "the colour is not what I expected, so I want the other one",
        "can a courier collect it from me again",
        "am I too late to cancel the purchase",
        "may I hand it in at one of your shops",
        "I ordered three to compare and will keep only one",
    ],
    "shipping": [
        "my parcel has not arrived",
        "the tracking page has not changed for days",
        "it says delivered but nothing is here",
        "can you send it to a different address",
        "when will my order leave the warehouse",
        "only one of the two boxes came",
        "the driver left it out in the rain",
        "do you deliver to islands",
        "customs are holding it",
        "the locker will not open with my code",
        "it went back to you before I could collect it",
        "nobody is home before six",
    ],
}
URGENT = ["I need this sorted today.", "This cannot wait.", "Please answer within the hour.", "I leave tonight."]
CALM = ["", "", "", "Thanks.", "No rush.", "Next week is fine.", "Let me know when you can.", "Have a good day."]
OPENINGS = ["", "", "Hello,", "Hi,", "Good morning,", "Sorry to bother you, but", "Second time of asking:"]
ITEMS = ["kettle", "desk lamp", "headset", "coffee grinder", "drill", "speaker", "fan", "toothbrush", "heater"]
SUBJECTS = ["Order {order}", "My {item}", "Question", "Help", "The {item}, order {order}", "Problem with my {item}"]


def make_ticket(rng: random.Random) -> dict[str, str]:
    phrases = PHRASES[rng.choice(list(PHRASES))]
    [phrase] = rng.choices(phrases, [1 / rank**1.3 for rank in range(1, len(phrases) + 1)])
    subject = rng.choice(SUBJECTS).format(order=rng.randrange(1000, 9999), item=rng.choice(ITEMS))
    closing = rng.choice(URGENT if rng.random() < 0.25 else CALM)
    return {"subject": subject, "body": f"{rng.choice(OPENINGS)} {phrase}. {closing}".strip()}


def true_labels(body: str) -> dict[str, str]:
    teams = (team for team, phrases in PHRASES.items() if any(phrase in body for phrase in phrases))
    return {"team": next(teams, "product"), "urgent": "yes" if any(phrase in body for phrase in URGENT) else "no"}


def another_team(team: str, rng: random.Random) -> str:
    return rng.choice([other for other in PHRASES if other != team])


def write_rows(path: Path, rows: list[dict[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_spreadsheets() -> None:
    rng = random.Random(0)
    labelled = [ticket | true_labels(ticket["body"]) for ticket in (make_ticket(rng) for _ in range(400))]
    for row in rng.sample(labelled, round(WRONG_LABELS * len(labelled))):
        row["team"] = another_team(row["team"], rng)
    write_rows(FOLDER / "tickets.csv", labelled)
    write_rows(FOLDER / "new_tickets.csv", [make_ticket(rng) for _ in range(600)])


def fill_in(path: Path) -> None:
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    write_rows(path, [row | {"new_label": true_labels(row["state.body"])[row["question"]]} for row in rows])
    print(f"Filled in {len(rows)} rows.")


class HostedApi(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        text = json.dumps(asked["state"])
        labels, rng = true_labels(text), random.Random(text)
        team = another_team(labels["team"], rng) if rng.random() < HOSTED_ERRORS else labels["team"]
        shares = {option: 0.96 if option == team else 0.01 for option in PHRASES}
        answers = {
            "team": {"type": "choice", "choice": team, "confidence": 0.95, "probabilities": shares},
            "urgent": {"type": "noul", "noul": 0.97 if labels["urgent"] == "yes" else 0.03},
        }
        reply = {
            "model": "hosted-stand-in",
            "answers": {name: answers[name] for name in asked["questions"]},
            "usage": {"input_tokens": len(json.dumps(asked)) // 4, "output_tokens": 0},
        }
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_: object) -> None:
        pass


def send(url: str, count: int, seed: int) -> None:
    rng, answered, wrong = random.Random(seed), Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for _ in range(count):
        ticket = make_ticket(rng)
        body = json.dumps({"model": "jev-latest", "state": ticket, "questions": QUESTIONS}).encode()
        with urlopen(Request(f"{url}/v1/systemone", body, {"content-type": "application/json"})) as reply:
            answers = json.load(reply)["answers"]
        said = {"team": answers["team"]["choice"], "urgent": "yes" if answers["urgent"]["noul"] > 0.5 else "no"}
        for name, label in true_labels(ticket["body"]).items():
            source = answers[name].get("x_source", "upstream")
            answered[name, source] += 1
            wrong[name, source] += said[name] != label
    for (name, source), times in sorted(answered.items()):
        print(f"{name}: {times} {source}, {wrong[name, source]} of them wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("spreadsheets", help="Write tickets.csv and new_tickets.csv again.")
    commands.add_parser("fill-in", help="Put the true labels into a review's CSV file.").add_argument("path", type=Path)
    commands.add_parser("hosted", help="Stand in for a hosted API.").add_argument("--port", type=int, required=True)
    sending = commands.add_parser("send", help="Send new tickets, as the application would.")
    sending.add_argument("url")
    sending.add_argument("--count", type=int, default=300)
    sending.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    match args.command:
        case "spreadsheets":
            write_spreadsheets()
        case "fill-in":
            fill_in(args.path)
        case "send":
            send(args.url, args.count, args.seed)
        case "hosted":
            with ThreadingHTTPServer(("127.0.0.1", args.port), HostedApi) as server:
                print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
                server.serve_forever()


if __name__ == "__main__":
    main()
